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
        return ta.stats(self.frames, workers=2)


def test_jobs_run_in_a_worker_that_may_not_start_processes(labelled, tmp_path):
    torch = pytest.importorskip("torch")
    frames = labelled.select(has=["image", "label"])
    [statistics] = torch.utils.data.DataLoader(Converting(frames, tmp_path), None, num_workers=1)
    assert statistics["frames"] == len(frames)
    assert len(list(tmp_path.rglob("*_leftImg8bit.png"))) == len(frames)
