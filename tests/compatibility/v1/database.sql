BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE blobs (
	sha256 TEXT NOT NULL,
	size BIGINT NOT NULL,
	revision TEXT,
	used_at DOUBLE,
	PRIMARY KEY (sha256)
);
INSERT INTO "blobs" VALUES('c9d1a6fd7eff5c03b0fefcb9231cba4b2060564943fe6825dd9cc89d731915b6',798,'798-1798176961957697260',1.79817696200446248055e+09);
INSERT INTO "blobs" VALUES('7031b7da2f9a5d5f756f5fae36f6e57b2e10977ee9c096efae18304eead4bde6',4774,'4774-1798176962105697253',1.79817696220162343977e+09);
INSERT INTO "blobs" VALUES('4212c713e44636f226f2843d39a4eaba65a7ad1fd6934a5c66a3803e2c6c395b',100,'100-1798176961497697281',1798176961.5387);
CREATE TABLE build_inputs (
	build_id TEXT NOT NULL,
	sha256 TEXT NOT NULL,
	PRIMARY KEY (build_id, sha256)
);
INSERT INTO "build_inputs" VALUES('d3d788176358f56a','c9d1a6fd7eff5c03b0fefcb9231cba4b2060564943fe6825dd9cc89d731915b6');
INSERT INTO "build_inputs" VALUES('d3d788176358f56a','7031b7da2f9a5d5f756f5fae36f6e57b2e10977ee9c096efae18304eead4bde6');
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
	report TEXT,
	PRIMARY KEY (id)
);
INSERT INTO "builds" VALUES('cd5b6bf2efa4e130','0359b553931d1e99','a8097c5c470b5259d39c2e34e4ae4fb907abd90b5c56d33681371e908708de4f','succeeded','cpu',5,1,5632,1.79817696118693923952e+09,1,0,'alpha','fleet','builder 1.0','["0.1.0", "builder 1.0", true]','14ea2ea3d27cdeadc5eda9c3ad96ec3da1b9d9911abeef532b09f4e72ce97a7f',1.79817699165511274339e+09,1.7981769613330631256e+09,NULL,1,1,'4212c713e44636f226f2843d39a4eaba65a7ad1fd6934a5c66a3803e2c6c395b',100,'{"target":"cpu","precision":"fp32","keep_fp32":[],"benchmark":true,"profile_layers":true,"keep_onnx":false,"onnx":"c9d1a6fd7eff5c03b0fefcb9231cba4b2060564943fe6825dd9cc89d731915b6","external_data":{},"npz":"7031b7da2f9a5d5f756f5fae36f6e57b2e10977ee9c096efae18304eead4bde6"}','{"manifest":{"inputs":[{"name":"points","dtype":"float32","shape":["N",4],"example_shape":[8,4],"cast_from":null,"values":null}],"outputs":[],"profiles":[{"N":{"min":1,"opt":null,"max":64}}],"steps":{},"checks":[],"format_version":1,"model_id":"0000000000000000000000000000000000000000000000000000000000000000","target":"cpu","precision":"fp32","precision_report":{"low_precision_weight_share":0.0,"kept_fp32":[],"arithmetic_widened":false},"built_by":{"backend":"cpu","version":"1.0","platform":"linux-x86_64","device":null,"compute_capabilities":[]},"tools":{},"engine":"model.onnx","not_measured":null,"notices":[],"estimated_memory":null,"builder_memory":null,"memory_plan":null,"build_seconds":null,"members":{}},"captures":null}');
INSERT INTO "builds" VALUES('d3d788176358f56a','6399a320b3c0771b','dc36d9a718be13c9af14f46acad5209fa0226c3916ead28b8515a223a4180f82','queued','cpu',5,1,5568,1.79817696349797654159e+09,0,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,'{"target":"cpu","precision":"fp16","keep_fp32":[],"benchmark":true,"profile_layers":true,"keep_onnx":false,"onnx":"c9d1a6fd7eff5c03b0fefcb9231cba4b2060564943fe6825dd9cc89d731915b6","external_data":{},"npz":"7031b7da2f9a5d5f756f5fae36f6e57b2e10977ee9c096efae18304eead4bde6"}',NULL);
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
	request TEXT NOT NULL,
	PRIMARY KEY (number)
);
INSERT INTO "jobs" VALUES(1,'0359b553931d1e99','cd5b6bf2efa4e130','succeeded','cpu',5,1.79817696118693923952e+09,1.79817696165511274339e+09,NULL,'built
0359b553931d1e99','{"id":"0359b553931d1e99","name":"built","state":"succeeded","cached":false,"attempts":1,"worker":"alpha","error":null,"target":"cpu","precision":"fp32","priority":5,"stage":null,"inputs":[{"name":"points","dtype":"float32","dims":[{"min":1,"opt":8,"max":64,"symbol":"N","step":null},{"min":4,"opt":4,"max":4,"symbol":null,"step":null}]}],"notices":[],"artifact":{"sha256":"4212c713e44636f226f2843d39a4eaba65a7ad1fd6934a5c66a3803e2c6c395b","size":100},"created_at":"2026-12-25T05:36:01.186939Z","started_at":"2026-12-25T05:36:01.333063Z","finished_at":"2026-12-25T05:36:01.655113Z","events":[{"at":"2026-12-25T05:36:01.186939Z","kind":"queued","detail":null},{"at":"2026-12-25T05:36:01.333063Z","kind":"started","detail":"on alpha"},{"at":"2026-12-25T05:36:01.655113Z","kind":"succeeded","detail":null}]}','{"target":"cpu","precision":"fp32","keep_fp32":[],"benchmark":true,"profile_layers":true,"keep_onnx":false,"onnx":"c9d1a6fd7eff5c03b0fefcb9231cba4b2060564943fe6825dd9cc89d731915b6","external_data":{},"npz":"7031b7da2f9a5d5f756f5fae36f6e57b2e10977ee9c096efae18304eead4bde6","name":"built","priority":5,"cache":true,"cached_only":false,"wait_for_worker":false,"ignore_memory":false}');
INSERT INTO "jobs" VALUES(2,'6399a320b3c0771b','d3d788176358f56a','queued','cpu',5,1.79817696349797654159e+09,NULL,NULL,'queued
6399a320b3c0771b','{"id":"6399a320b3c0771b","name":"queued","state":"queued","cached":false,"attempts":0,"worker":null,"error":null,"target":"cpu","precision":"fp16","priority":5,"stage":null,"inputs":[{"name":"points","dtype":"float32","dims":[{"min":1,"opt":8,"max":64,"symbol":"N","step":null},{"min":4,"opt":4,"max":4,"symbol":null,"step":null}]},{"name":"gains","dtype":"float32","dims":[{"min":1,"opt":8,"max":64,"symbol":"N","step":null},{"min":1,"opt":1,"max":1,"symbol":null,"step":null}]}],"notices":[],"artifact":null,"created_at":"2026-12-25T05:36:03.497977Z","started_at":null,"finished_at":null,"events":[{"at":"2026-12-25T05:36:03.497977Z","kind":"queued","detail":null}]}','{"target":"cpu","precision":"fp16","keep_fp32":[],"benchmark":true,"profile_layers":true,"keep_onnx":false,"onnx":"c9d1a6fd7eff5c03b0fefcb9231cba4b2060564943fe6825dd9cc89d731915b6","external_data":{},"npz":"7031b7da2f9a5d5f756f5fae36f6e57b2e10977ee9c096efae18304eead4bde6","name":"queued","priority":5,"cache":true,"cached_only":false,"wait_for_worker":false,"ignore_memory":false}');
CREATE TABLE log_lines (
	build_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	text TEXT NOT NULL,
	PRIMARY KEY (build_id, number)
);
INSERT INTO "log_lines" VALUES('cd5b6bf2efa4e130',0,'built');
CREATE TABLE service (
	id INTEGER NOT NULL,
	job_changes BIGINT NOT NULL,
	log_changes BIGINT NOT NULL,
	watched_at DOUBLE NOT NULL,
	cleaned_at DOUBLE NOT NULL,
	link_secret TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "service" VALUES(1,4,1,1.79817696215911984438e+09,1.7981769560563156605e+09,'not-a-secret');
CREATE TABLE tallies (
	hour INTEGER NOT NULL,
	name TEXT NOT NULL,
	amount DOUBLE NOT NULL,
	PRIMARY KEY (hour, name)
);
INSERT INTO "tallies" VALUES(499493,'submitted',2.0);
INSERT INTO "tallies" VALUES(499493,'builds',1.0);
INSERT INTO "tallies" VALUES(499493,'build_seconds',0.322049617767334);
INSERT INTO "tallies" VALUES(499493,'succeeded',1.0);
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
	revoked_at DOUBLE,
	PRIMARY KEY (id)
);
INSERT INTO "tokens" VALUES('7cc8a101','531854cef641648c7817441c3a04ae025e91d882aa1ac318057cba7e979b2140','test','admin',1.79817696365011477467e+09,NULL);
CREATE TABLE workers (
	name TEXT NOT NULL,
	circle TEXT NOT NULL,
	seen_at DOUBLE NOT NULL,
	live_until DOUBLE NOT NULL,
	announcement TEXT NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO "workers" VALUES('alpha','fleet',1.79817696165511274339e+09,0.0,'{"name":"alpha","version":"0.1.0","targets":[{"target":"cpu","builder":"builder 1.0","device":"a device","memory_bytes":1073741824}],"draining":false}');
CREATE INDEX jobs_by_build ON jobs (build_id);
CREATE INDEX jobs_by_target ON jobs (target, number);
CREATE INDEX jobs_by_end ON jobs (finished_at);
CREATE UNIQUE INDEX jobs_by_id ON jobs (id);
CREATE UNIQUE INDEX jobs_by_idempotency_key ON jobs (idempotency_key);
CREATE INDEX jobs_by_state ON jobs (state, number);
CREATE INDEX builds_by_spec ON builds (spec_key);
CREATE INDEX builds_by_state ON builds (state, target);
CREATE INDEX build_inputs_by_blob ON build_inputs (sha256);
CREATE INDEX blobs_by_use ON blobs (used_at);
CREATE UNIQUE INDEX tokens_by_secret ON tokens (secret_hash);
COMMIT;
