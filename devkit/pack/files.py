"""Accounts for the files in a pack's folder."""

import msgspec

from devkit.accounting import ANY_NAME, Account, Cause
from devkit.pack import contents
from devkit.storage import File
from devkit.unread import Unread

_OTHER = Cause(ANY_NAME, "not belonging to the pack", "Keep other data outside a pack's folder.")


def unread_in_pack(account: Account) -> list[Unread]:
    """Describe the files that the pack's table of contents does not name."""
    store = account.store
    table = msgspec.json.decode(File(store, contents.NAME).read(), type=contents.Contents)
    own = {frame.shard for group in table.groups for frame in group.frames}
    own |= {*table.buses.values(), contents.NAME, "manifest.json"}
    for run in account.runs(store):
        if run not in own:
            account.add_unknown(store, run)
    return account.unread(_OTHER)
