"""Models that only the GPU scenarios need."""

from tests.runtime.bundles import make_model, scaling


def three_bands():
    return scaling({"N": (1, 8)}, {"N": (9, 32)}, {"N": (33, 64)})


def doubling_from_empty():
    return make_model("g (float[N, 2] x) => (float[N, 2] y) { y = Add(x, x) }", {"N": (0, 4096)})


def finding():
    return make_model("g (float[N] x) => (int64[1, found] where) { where = NonZero(x) }", {"N": (1, 4096)})


def mixed_types():
    text = """g (uint8[N] pixels, bool[N] mask, int64[N] ids, float16 gain, float[2] unused)
        => (float16[N] scaled, bool[N] inverse, int64[N] negated) {
        wide = Cast <to = 10> (pixels)
        scaled = Mul(wide, gain)
        inverse = Not(mask)
        negated = Neg(ids)
    }"""
    return make_model(text)


def echoing():
    return make_model("g (float[N] x) => (float[N] x, float[N] y) { y = Neg(x) }")
