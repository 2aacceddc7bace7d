import gzip
import struct

import pytest
import torch
from torchvision.datasets import MNIST

from ampcourse import data


def test_the_sample_is_stratified_shuffled_and_disjoint():
    train, test = data.mnist()
    for part, per_digit in ((train, 400), (test, 100)):
        images, labels = part.tensors
        assert images.shape == (10 * per_digit, 1, 28, 28)
        assert (images.dtype, images.min(), images.max()) == (torch.float32, 0, 1)
        assert labels.bincount().tolist() == [per_digit] * 10
        assert len(labels[:100].unique()) == 10
    both = torch.cat([train.tensors[0], test.tensors[0]]).flatten(1)
    assert len(both.unique(dim=0)) == 5000


def test_labels_belong_to_their_images():
    (images, labels), (test_images, test_labels) = (part.tensors for part in data.mnist())
    nearest = torch.cdist(test_images.flatten(1), images.flatten(1)).argmin(dim=1)
    assert (labels[nearest] == test_labels).float().mean() > 0.9


def test_batches_are_full_seeded_and_cover_each_epoch():
    numbers = torch.utils.data.TensorDataset(torch.arange(12))

    def draw(seed):
        return torch.stack([batch for (batch,) in data.batches(numbers, 4, steps=7, seed=seed)])

    assert draw(0).shape == (7, 4)
    assert sorted(draw(0)[3:6].flatten().tolist()) == list(range(12))
    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))
    with pytest.raises(ValueError, match="from 1 to 12"):
        next(data.batches(numbers, 13, steps=1))


@pytest.fixture
def raw_folder(tmp_path, monkeypatch):
    """Make the folder for the full set, on a machine whose only mirror is an empty local folder."""
    monkeypatch.setattr(MNIST, "mirrors", [(tmp_path / "mirror").as_uri() + "/"])
    monkeypatch.setenv("AMPCOURSE_DATA", str(tmp_path))
    folder = tmp_path / "MNIST" / "raw"
    folder.mkdir(parents=True)
    return folder


def write_archives(folder):
    for prefix, count in (("train", 6), ("t10k", 2)):
        images = struct.pack(">4I", 2051, count, 28, 28) + b"\xff" * (count * 784)
        labels = struct.pack(">2I", 2049, count) + bytes(range(count))
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


def test_a_failed_download_says_where_to_put_the_files(raw_folder):
    with pytest.raises(data.DownloadError, match="could not be downloaded") as error:
        data.mnist(full=True)
    assert str(raw_folder) in str(error.value)
    assert "t10k-labels-idx1-ubyte" in str(error.value)


def test_files_put_there_by_hand_are_used(raw_folder):
    write_archives(raw_folder)
    train, test = data.mnist(full=True)
    assert (len(train), len(test)) == (6, 2)
    assert torch.equal(train[5][0], torch.ones(1, 28, 28))
    assert train[5][1] == 5


@pytest.mark.parametrize(
    "content", [b"", b"<html>Not found</html>", struct.pack(">4I", 2051, 6, 28, 28)]
)
def test_a_damaged_file_is_reported(raw_folder, content):
    write_archives(raw_folder)
    (raw_folder / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(data.DownloadError, match="damaged"):
        data.mnist(full=True)
