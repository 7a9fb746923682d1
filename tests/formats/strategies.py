from hypothesis import strategies as st

from enginesmith_shared.formats.ranges import Range, Step
from enginesmith_shared.formats.signature import InputSpec, OutputSpec
from enginesmith_shared.formats.stamp import Stamp

symbols = st.from_regex(r"[A-Za-z_][A-Za-z0-9_]{0,5}", fullmatch=True)
names = st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=8)


@st.composite
def ranges(draw):
    low, middle, high = sorted(draw(st.lists(st.integers(0, 50_000), min_size=3, max_size=3)))
    return Range(min=low, opt=draw(st.sampled_from([None, middle])), max=high)


@st.composite
def stamps(draw):
    axes = st.sampled_from(draw(st.lists(symbols, min_size=1, max_size=3))) | st.integers(0, 9)
    shapes = draw(st.dictionaries(names, st.lists(axes, max_size=4), min_size=1, max_size=3))
    used = sorted({axis for shape in shapes.values() for axis in shape if isinstance(axis, str)})
    profiles = draw(st.lists(st.fixed_dictionaries(dict.fromkeys(used, ranges())), min_size=1, max_size=3))
    example = {symbol: draw(st.integers(bounds.min, bounds.max)) for symbol, bounds in profiles[0].items()}
    return Stamp(
        model_id="0" * 64,
        inputs=[
            InputSpec(name=name, dtype="float32", shape=shape, example_shape=[example.get(a, a) for a in shape])
            for name, shape in shapes.items()
        ],
        outputs=[OutputSpec(name=draw(names), dtype="int64", shape=draw(st.none() | st.lists(st.none() | axes)))],
        profiles=profiles,
        steps={symbol: Step(step=4, remainders=(size % 4,)) for symbol, size in example.items() if draw(st.booleans())},
    )
