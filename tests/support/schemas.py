"""JSON schemas, generated."""

from hypothesis import strategies as st

_NAMES = st.text(st.sampled_from('ab"\\é龍 \n<'), max_size=3)
_LEAVES = st.one_of(
    st.sampled_from([{"type": "boolean"}, {"type": "null"}, {"type": "string", "format": "date"}]),
    st.builds(
        lambda low, span: {"type": "integer", "minimum": low, "maximum": low + span},
        st.integers(-99, 99),
        st.integers(0, 99),
    ),
    st.builds(lambda most: {"type": "string", "maxLength": most}, st.integers(0, 4)),
    st.just({"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}),
    st.just({"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25}),
    st.builds(lambda values: {"enum": values}, st.lists(_NAMES | st.integers(0, 9), min_size=1, max_size=3)),
)


def objects(inner):
    def described(properties, required):
        names = list(properties)[:required]
        return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}

    return st.builds(described, st.dictionaries(_NAMES, inner, max_size=3), st.integers(0, 3))


def _nested(inner):
    return st.one_of(
        objects(inner),
        st.builds(
            lambda items, least: {"type": "array", "items": items, "minItems": least, "maxItems": 2},
            inner,
            st.integers(0, 2),
        ),
        st.builds(lambda options: {"anyOf": options}, st.lists(inner, min_size=1, max_size=2)),
    )


SCHEMAS = st.recursive(_LEAVES, _nested, max_leaves=4)
