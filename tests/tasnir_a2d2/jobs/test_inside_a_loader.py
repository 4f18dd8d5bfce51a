import pytest

import tasnir_a2d2 as ta


class Converting:
    """A dataset whose one item converts some frames."""

    def __init__(self, frames, out):
        self.frames, self.out = frames, out

    def __len__(self):
        return 1

    def __getitem__(self, index):
        ta.convert(self.frames, self.out, to="cityscapes", workers=2)
        with pytest.raises(ta.RequestError, match="forked"):
            self.frames.table("points")
        return ta.stats(self.frames.select(where="camera like '%'"), workers=2)


def test_jobs_run_in_a_worker_that_may_not_start_processes(labelled, tmp_path):
    torch = pytest.importorskip("torch")
    frames = labelled.select(has=["image", "label"])
    frames.table("points")  # this starts Polars' threads, which a fork does not copy
    items = Converting(frames, tmp_path)
    [statistics] = torch.utils.data.DataLoader(items, None, num_workers=1, timeout=120)
    assert statistics["frames"] == len(frames)
    assert len(list(tmp_path.rglob("*_leftImg8bit.png"))) == len(frames)
