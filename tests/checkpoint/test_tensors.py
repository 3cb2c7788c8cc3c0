import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.checkpoint.weights.files import read_weights
from slipway.checkpoint.weights.pickled import read_pickled
from slipway.checkpoint.weights.tensors import ITEM_BYTES, HeaderBudget, Tensor, read_header, write_header
from slipway.core.errors import Code, SlipwayError
from slipway.hub.repo import FolderRepo, Repo, RepoFile

TENSORS = st.lists(
    st.builds(
        Tensor,
        st.text(min_size=1),
        st.sampled_from(list(ITEM_BYTES)),
        st.lists(st.integers(1, 5), max_size=3).map(tuple),
    ),
    unique_by=lambda tensor: tensor.name,
    min_size=1,
    max_size=4,
)


class OneFile(Repo):
    def __init__(self, data, size=None):
        self.name, self.data, self.files, self.most_asked = "a/b", data, {"f": RepoFile(size or len(data))}, 0

    def read_into(self, name, start, buffer):
        self.most_asked = max(self.most_asked, len(buffer))
        buffer[:] = self.data[start : start + len(buffer)].ljust(len(buffer))


def file_of(tensors):
    return write_header(tensors) + bytes(sum(tensor.nbytes for tensor in tensors))


@given(TENSORS)
def test_a_header_reads_back(tensors):
    assert read_header(OneFile(file_of(tensors)), "f", HeaderBudget("r")) == tensors


@given(TENSORS, st.data())
def test_a_file_that_is_cut_anywhere_is_incomplete(tensors, data):
    whole = file_of(tensors)
    with pytest.raises(SlipwayError) as raised:
        read_header(OneFile(whole[: data.draw(st.integers(0, len(whole) - 1))]), "f", HeaderBudget("r"))
    assert raised.value.code is Code.INCOMPLETE_REPO


@pytest.mark.parametrize("reader", [read_header, read_pickled])
@given(noise=st.binary())
def test_noise_is_refused_with_a_code(reader, noise):
    with pytest.raises(SlipwayError):
        reader(OneFile(noise), "f", HeaderBudget("r"))


def test_a_header_that_claims_gigabytes_is_refused_before_it_is_read():
    repo = OneFile((2**33).to_bytes(8, "little"), size=2**34)
    with pytest.raises(SlipwayError, match="no header that fits"):
        read_header(repo, "f", HeaderBudget("r"))
    assert repo.most_asked <= 64 * 1024


def test_headers_are_limited_in_sum(tmp_path):
    header = json.dumps({"__metadata__": {"padding": "x" * 12_000_000}}).encode()
    for name in (names := [f"{number}.safetensors" for number in range(3)]):
        (tmp_path / name).write_bytes(len(header).to_bytes(8, "little") + header)
    assert len(read_weights(FolderRepo(str(tmp_path)), names[:2])) == 2
    with pytest.raises(SlipwayError, match=r"32\.0 MB in all"):
        read_weights(FolderRepo(str(tmp_path)), names)
