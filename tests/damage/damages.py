"""The ways in which a stored file goes bad. Each function takes the file's path."""


def empty(path):
    path.write_bytes(b"")


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def changed_byte(path):
    """Change the first digit after the middle, if there is one, so that JSON still parses."""
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    at = next((at for at in range(middle, len(content)) if content[at] in b"0123456789"), middle)
    content[at] ^= 1
    path.write_bytes(content)


def unreadable(path):
    """Make it a link to itself, since permissions would not stop root."""
    path.unlink()
    path.symlink_to(path.name)


def missing(path):
    path.unlink()


DAMAGES = (empty, cut, changed_byte, unreadable, missing)


def snapshot(path):
    """Return something that differs if anything has written to the path since."""
    return "link" if path.is_symlink() else path.read_bytes() if path.exists() else None
