BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('2');
CREATE TABLE blobs (
	sha256 TEXT NOT NULL, 
	size BIGINT NOT NULL, 
	revision TEXT, 
	used_at DOUBLE, removing_until DOUBLE, 
	PRIMARY KEY (sha256)
);
INSERT INTO "blobs" VALUES('79069e212f38bbc5cc1570744170ba349e53da904fc6184d97a9875d9ef9a881',2261,'2261-1798233614221738931',1.79823361448112607006e+09,NULL);
INSERT INTO "blobs" VALUES('009c0e6193e3b84dbe6464a2c0b38b62234566bce4a0f278f8b893f133f0a18f',11280,'11280-1798233614587225304',1.79823361463076901436e+09,NULL);
INSERT INTO "blobs" VALUES('d89c09c935f114ce1fbb49c91a82fc4e754a6445d8ce7bea81a4d9d26d8152ea',7641,'7641-1798233626465738715',1.79823362658509898186e+09,NULL);
CREATE TABLE build_inputs (
	build_id TEXT NOT NULL, 
	sha256 TEXT NOT NULL, 
	PRIMARY KEY (build_id, sha256)
);
INSERT INTO "build_inputs" VALUES('743b2d56808d802e','d89c09c935f114ce1fbb49c91a82fc4e754a6445d8ce7bea81a4d9d26d8152ea');
INSERT INTO "build_inputs" VALUES('743b2d56808d802e','009c0e6193e3b84dbe6464a2c0b38b62234566bce4a0f278f8b893f133f0a18f');
CREATE TABLE builds (
	id TEXT NOT NULL, 
	job_id TEXT NOT NULL, 
	spec_key TEXT NOT NULL, 
	state TEXT NOT NULL, 
	target TEXT NOT NULL, 
	priority INTEGER NOT NULL, 
	has_samples BOOLEAN NOT NULL, 
	memory_floor BIGINT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	attempts INTEGER NOT NULL, 
	faults INTEGER NOT NULL, 
	worker TEXT, 
	circle TEXT, 
	builder TEXT, 
	toolchain TEXT, 
	lease_key TEXT, 
	lease_ends_at DOUBLE, 
	started_at DOUBLE, 
	stage TEXT, 
	log_lines INTEGER NOT NULL, 
	attempt_log_lines INTEGER NOT NULL, 
	artifact TEXT, 
	artifact_size BIGINT, 
	spec TEXT NOT NULL, 
	report TEXT, pinned_device TEXT, preferred_device TEXT, device TEXT, instance TEXT, last_log_change BIGINT, needs TEXT DEFAULT '' NOT NULL, failed_on TEXT DEFAULT '' NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "builds" VALUES('9e88b3a16df6ca91','8c96c36fb24f8c43','90dda90c2ec22a3705a84c6763a36a22a88c5f4e4d2ade00e167a502912be2b0','succeeded','cpu',5,1,1232,1.79823362583653378488e+09,1,0,'alpha','fleet','builder 1.0','["0.2.0", "builder 1.0", true]','fd412264454978f1e0b2167e92b3545e08ad3b15965cbd0c20132a5a8a843ebd',1.79823422678524971005e+09,1.79823362604152846332e+09,NULL,1,1,'d89c09c935f114ce1fbb49c91a82fc4e754a6445d8ce7bea81a4d9d26d8152ea',7641,'{"target":"cpu","onnx":"79069e212f38bbc5cc1570744170ba349e53da904fc6184d97a9875d9ef9a881","npz":"009c0e6193e3b84dbe6464a2c0b38b62234566bce4a0f278f8b893f133f0a18f"}','{"manifest":{"inputs":[{"name":"tokens","dtype":"int64","shape":["S"],"example_shape":[2],"cast_from":null,"values":null,"value_bounds":[0,9]},{"name":"mask","dtype":"float32","shape":["P+S"],"example_shape":[5],"cast_from":null,"values":null,"value_bounds":null},{"name":"cache","dtype":"float32","shape":["P",4],"example_shape":[3,4],"cast_from":null,"values":null,"value_bounds":null}],"outputs":[{"name":"logits","dtype":"float32","shape":[1,10],"rows_from":null},{"name":"new_cache","dtype":"float32","shape":["P + S",4],"rows_from":null}],"profiles":[{"S":{"min":2,"opt":null,"max":4},"P":{"min":0,"opt":null,"max":12},"P+S":{"min":2,"opt":null,"max":16}},{"S":{"min":1,"opt":null,"max":1},"P":{"min":1,"opt":null,"max":12},"P+S":{"min":2,"opt":null,"max":13}}],"steps":{},"checks":[],"relations":{"P+S":{"terms":{"P":1,"S":1},"constant":0}},"state":[{"input":"cache","output":"new_cache"}],"capacities":[],"unchecked":false,"format_version":2,"model_id":"f0864d57aa63dc9fb88e4afe97afb3bb2131b1f6b82b7375a6b29f8e3463558a","target":"cpu","precision":"fp32","options":{"target":"cpu","precision":"fp32","keep_fp32":[],"io_precision":"fp32","calibration":"mse","keep_sensitive":true,"benchmark":true,"profile_layers":true,"keep_onnx":false,"workspace":null,"opt_level":null,"aux_streams":null,"tf32":false,"sparsity":false,"weight_streaming":false,"dla_core":null,"refittable":false,"version_compatible":false,"hardware_compatible":false,"plugin":[],"device":null},"rewrites":[],"precision_report":{"low_precision_weight_share":0.0,"quantised_weight_share":0.0,"kept_fp32":[],"kept_unquantised":[],"arithmetic_widened":false},"built_by":{"backend":"cpu","version":"1.32.0","platform":"linux-x86_64","device":null,"compute_capabilities":[],"hardware_compatible":false,"version_compatible":false,"dla_core":null,"weight_streaming":false,"plugin_libraries":[]},"tools":{"enginesmith":"0.2.0","python":"3.11.7","onnx":"1.24.0","onnxruntime":"1.32.0"},"engine":"model.onnx","not_measured":null,"notices":[],"estimated_memory":{"weights":376,"activations":856,"scratch":0},"builder_memory":null,"memory_plan":{"precision":"fp32","backend":"cpu","min":{"weights":376,"activations":84,"scratch":160,"peak":620,"io":68,"sizes":{"S":1,"P":0,"P+S":1},"peak_node":{"name":"head/Gemm","op_type":"Gemm","module":"head"}},"opt":{"weights":376,"activations":220,"scratch":160,"peak":756,"io":204,"sizes":{"S":2,"P":3,"P+S":5},"peak_node":{"name":"head/Gemm","op_type":"Gemm","module":"head"}},"max":{"weights":376,"activations":856,"scratch":0,"peak":1232,"io":584,"sizes":{"S":4,"P":12,"P+S":16},"peak_node":{"name":"ReduceSum","op_type":"ReduceSum","module":null}},"unsized":[]},"sparse_layers":[],"build_seconds":0.8449325629990199,"members":{"captures/outputs.npz":{"sha256":"88a9015f4d52b3bc413bd097911710f9d21a3d80ca37fd862fd772eb367368e4","size":7044},"captures/report.json":{"sha256":"38215d944dc7a685f4465905d422aa61bb52e78b9391646a71dc476bf53abcf8","size":7471},"build.log":{"sha256":"9ba2e5197fe4836f617d498c4cbb15ff326dbb30b00dabc289158cdeefc60045","size":854},"model.onnx":{"sha256":"7dc31efe06d4d7828fe4f031a4340d11414c4968c032357ccf1840a37d745e38","size":2448}}},"captures":null,"graph_check":null}',NULL,NULL,NULL,'alpha',1,'format:2 kind:build option:target precision:fp32','');
INSERT INTO "builds" VALUES('743b2d56808d802e','0d96e2055bf309ee','db1d4ac9877919903266c4e7fc51e9436407e78457844fa14cece56ccc3d5b5e','queued','cpu',5,1,1232,1.7982336285384614467e+09,0,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,'{"kind":"measure","target":"cpu","bundle":"d89c09c935f114ce1fbb49c91a82fc4e754a6445d8ce7bea81a4d9d26d8152ea","npz":"009c0e6193e3b84dbe6464a2c0b38b62234566bce4a0f278f8b893f133f0a18f"}',NULL,NULL,NULL,NULL,NULL,NULL,'format:2 kind:measure precision:fp32','');
CREATE TABLE jobs (
	number INTEGER NOT NULL, 
	id TEXT NOT NULL, 
	build_id TEXT NOT NULL, 
	state TEXT NOT NULL, 
	target TEXT NOT NULL, 
	priority INTEGER NOT NULL, 
	created_at DOUBLE NOT NULL, 
	finished_at DOUBLE, 
	idempotency_key TEXT, 
	search TEXT NOT NULL, 
	document TEXT NOT NULL, 
	request TEXT NOT NULL, owner TEXT, token_id TEXT, queued_at DOUBLE, deadline DOUBLE, pinned_bundle TEXT, last_change BIGINT, 
	PRIMARY KEY (number)
);
INSERT INTO "jobs" VALUES(1,'8c96c36fb24f8c43','9e88b3a16df6ca91','succeeded','cpu',5,1.79823362583653378488e+09,1.79823362678524971015e+09,NULL,'built
8c96c36fb24f8c43','{"id":"8c96c36fb24f8c43","name":"built","state":"succeeded","cached":false,"attempts":1,"worker":"alpha","error":null,"target":"cpu","precision":"fp32","exact_precision":null,"priority":5,"kind":"build","owner":"ci","options":{},"timeout_seconds":null,"stage":null,"prefer_device":null,"device":null,"inputs":[{"name":"tokens","dtype":"int64","dims":[{"min":1,"opt":2,"max":4,"symbol":"S","step":null,"follows":null}]},{"name":"mask","dtype":"float32","dims":[{"min":2,"opt":5,"max":16,"symbol":"P+S","step":null,"follows":"P+S"}]},{"name":"cache","dtype":"float32","dims":[{"min":0,"opt":3,"max":12,"symbol":"P","step":null,"follows":null},{"min":4,"opt":4,"max":4,"symbol":null,"step":null,"follows":null}]}],"profiles":[{"S":{"min":2,"opt":null,"max":4},"P":{"min":0,"opt":null,"max":12},"P+S":{"min":2,"opt":null,"max":16}},{"S":{"min":1,"opt":null,"max":1},"P":{"min":1,"opt":null,"max":12},"P+S":{"min":2,"opt":null,"max":13}}],"unchecked":false,"notices":[],"samples_failed":false,"artifact":{"sha256":"d89c09c935f114ce1fbb49c91a82fc4e754a6445d8ce7bea81a4d9d26d8152ea","size":7641},"created_at":"2026-12-25T21:20:25.836534Z","started_at":"2026-12-25T21:20:26.041528Z","finished_at":"2026-12-25T21:20:26.785250Z","state_since":"2026-12-25T21:20:26.785250Z","waited_seconds":0.205,"build_seconds":0.744,"retry_of":null,"retried_as":null,"pinned_by":"ci","purged_by":null,"events":[{"at":"2026-12-25T21:20:25.836534Z","kind":"queued","detail":null,"actor":"ci"},{"at":"2026-12-25T21:20:26.041528Z","kind":"started","detail":"on alpha","actor":null},{"at":"2026-12-25T21:20:26.785250Z","kind":"succeeded","detail":null,"actor":null},{"at":"2026-12-25T21:20:27.382573Z","kind":"pinned","detail":null,"actor":"ci"}]}','{"target":"cpu","name":"built","onnx":"79069e212f38bbc5cc1570744170ba349e53da904fc6184d97a9875d9ef9a881","npz":"009c0e6193e3b84dbe6464a2c0b38b62234566bce4a0f278f8b893f133f0a18f"}','ci','9e38b05c',NULL,NULL,'d89c09c935f114ce1fbb49c91a82fc4e754a6445d8ce7bea81a4d9d26d8152ea',4);
INSERT INTO "jobs" VALUES(2,'0d96e2055bf309ee','743b2d56808d802e','queued','cpu',5,1.7982336285384614467e+09,NULL,NULL,'queued
0d96e2055bf309ee','{"id":"0d96e2055bf309ee","name":"queued","state":"queued","cached":false,"attempts":0,"worker":null,"error":null,"target":"cpu","precision":"fp32","exact_precision":null,"priority":5,"kind":"measure","owner":"ci","options":{},"timeout_seconds":null,"stage":null,"prefer_device":null,"device":null,"inputs":[{"name":"tokens","dtype":"int64","dims":[{"min":1,"opt":2,"max":4,"symbol":"S","step":null,"follows":null}]},{"name":"mask","dtype":"float32","dims":[{"min":2,"opt":5,"max":16,"symbol":"P+S","step":null,"follows":"P+S"}]},{"name":"cache","dtype":"float32","dims":[{"min":0,"opt":3,"max":12,"symbol":"P","step":null,"follows":null},{"min":4,"opt":4,"max":4,"symbol":null,"step":null,"follows":null}]}],"profiles":[],"unchecked":false,"notices":[],"samples_failed":false,"artifact":null,"created_at":"2026-12-25T21:20:28.538461Z","started_at":null,"finished_at":null,"state_since":"2026-12-25T21:20:28.538461Z","waited_seconds":0.0,"build_seconds":null,"retry_of":null,"retried_as":null,"pinned_by":null,"purged_by":null,"events":[{"at":"2026-12-25T21:20:28.538461Z","kind":"queued","detail":null,"actor":"ci"}]}','{"kind":"measure","target":"cpu","name":"queued","bundle":"d89c09c935f114ce1fbb49c91a82fc4e754a6445d8ce7bea81a4d9d26d8152ea","npz":"009c0e6193e3b84dbe6464a2c0b38b62234566bce4a0f278f8b893f133f0a18f"}','ci','9e38b05c',1.7982336285384614467e+09,NULL,NULL,5);
CREATE TABLE log_lines (
	build_id TEXT NOT NULL, 
	number INTEGER NOT NULL, 
	text TEXT NOT NULL, 
	PRIMARY KEY (build_id, number)
);
INSERT INTO "log_lines" VALUES('9e88b3a16df6ca91',0,'built');
CREATE TABLE own_bundles (
	sha256 TEXT NOT NULL, 
	made_at DOUBLE NOT NULL, 
	PRIMARY KEY (sha256)
);
INSERT INTO "own_bundles" VALUES('d89c09c935f114ce1fbb49c91a82fc4e754a6445d8ce7bea81a4d9d26d8152ea',1.79823362678524971015e+09);
CREATE TABLE service (
	id INTEGER NOT NULL, 
	job_changes BIGINT NOT NULL, 
	log_changes BIGINT NOT NULL, 
	watched_at DOUBLE NOT NULL, 
	cleaned_at DOUBLE NOT NULL, 
	link_secret TEXT NOT NULL, policy TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "service" VALUES(1,5,1,1.79823362726388335229e+09,1.79823361191083860399e+09,'not-a-secret','{"store_url": null}');
CREATE TABLE tallies (
	hour INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	amount DOUBLE NOT NULL, 
	PRIMARY KEY (hour, name)
);
INSERT INTO "tallies" VALUES(499509,'submitted',2.0);
INSERT INTO "tallies" VALUES(499509,'builds',1.0);
INSERT INTO "tallies" VALUES(499509,'build_seconds',7.43721246719360351562e-01);
INSERT INTO "tallies" VALUES(499509,'succeeded',1.0);
CREATE TABLE timing_caches (
	target TEXT NOT NULL, 
	builder TEXT NOT NULL, 
	sha256 TEXT NOT NULL, 
	PRIMARY KEY (target, builder)
);
CREATE TABLE tokens (
	id TEXT NOT NULL, 
	secret_hash TEXT NOT NULL, 
	name TEXT NOT NULL, 
	role TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	revoked_at DOUBLE, expires_at DOUBLE, used_at DOUBLE, max_queued INTEGER, max_priority INTEGER, 
	PRIMARY KEY (id)
);
INSERT INTO "tokens" VALUES('9e38b05c','531854cef641648c7817441c3a04ae025e91d882aa1ac318057cba7e979b2140','ci','admin',1.79823361243246269223e+09,NULL,NULL,1.79823361413227844236e+09,5,NULL);
CREATE TABLE workers (
	name TEXT NOT NULL, 
	instance TEXT NOT NULL, 
	circle TEXT NOT NULL, 
	seen_at DOUBLE NOT NULL, 
	live_until DOUBLE NOT NULL, 
	announcement TEXT NOT NULL, 
	stopped BOOLEAN NOT NULL, 
	drained_by TEXT, 
	served TEXT, 
	PRIMARY KEY (name, instance)
);
INSERT INTO "workers" VALUES('alpha','alpha','fleet',1.79823362678524971015e+09,1.79823422678524971005e+09,'{"name":"alpha","version":"0.2.0","targets":[{"target":"cpu","builder":"builder 1.0","device":"a device","memory_bytes":1073741824,"features":["format:1","format:2","kind:build","kind:measure","option:benchmark","option:keep_fp32","option:keep_onnx","option:precision","option:profile_layers","option:target","precision:bf16","precision:fp16","precision:fp32","precision:int8","rewrite:accumulating_scatter_nd","rewrite:attention_nan_guards","rewrite:declare_inputs","rewrite:default_scatter_reductions","rewrite:inline_functions","rewrite:narrow_float64","rewrite:raise_opset","rewrite:sparse_operators","rewrite:squeeze_axes"]}],"withdrawn":[],"draining":false,"instance":null}',0,NULL,'["ci"]');
CREATE INDEX jobs_by_end ON jobs (finished_at);
CREATE UNIQUE INDEX jobs_by_id ON jobs (id);
CREATE INDEX jobs_by_target ON jobs (target, number);
CREATE UNIQUE INDEX jobs_by_idempotency_key ON jobs (idempotency_key);
CREATE INDEX jobs_by_state ON jobs (state, number);
CREATE INDEX jobs_by_build ON jobs (build_id);
CREATE INDEX builds_by_state ON builds (state, target);
CREATE INDEX builds_by_spec ON builds (spec_key);
CREATE INDEX build_inputs_by_blob ON build_inputs (sha256);
CREATE INDEX blobs_by_use ON blobs (used_at);
CREATE UNIQUE INDEX tokens_by_secret ON tokens (secret_hash);
CREATE INDEX jobs_by_owner ON jobs (owner, number);
CREATE INDEX jobs_by_wait ON jobs (queued_at);
CREATE INDEX jobs_by_deadline ON jobs (deadline);
CREATE INDEX jobs_by_pinned_bundle ON jobs (pinned_bundle);
CREATE INDEX jobs_by_change ON jobs (last_change);
CREATE INDEX builds_by_log_change ON builds (last_log_change);
COMMIT;
