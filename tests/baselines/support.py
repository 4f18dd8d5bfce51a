"""What the tests of the baselines share."""

from PIL import Image

# torchrun's own store would listen on every interface, so it is given one to share.
TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore(
    "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
)
where = f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}"
run.main([*where.split(), "--nproc-per-node", "2", "--no-python", *sys.argv[1:]])
"""


def write_masks(folder, frames, name=lambda sample: sample.key, picture=Image.fromarray):
    for sample in frames:
        (file := folder / f"{name(sample)}.png").parent.mkdir(parents=True, exist_ok=True)
        picture(sample.label()).save(file)
    return folder
