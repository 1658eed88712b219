"""Tries three fixes in forks of a running sandbox, merges the one whose test passes, and then undoes that.

python try_and_merge.py
"""

import httpx

import wsfs

SHOP = """\
def price(coffees):
    "A coffee costs 4, and every third one is free."
    return coffees * 4
"""
FIXES = ["coffees * 4 - 4", "(coffees - coffees // 3) * 4", "coffees * 8 // 3"]
TEST = "python -B -c 'from shop import price; assert price(3) == 8 and price(7) == 20'"

# A dev server. It loads the shop when it starts, and after that only when inotify reports a change.
SERVER = r"""
import ctypes, os, select, socket

libc = ctypes.CDLL(None)
changes = libc.inotify_init()
libc.inotify_add_watch(changes, b".", 0x8 | 0x80)  # IN_CLOSE_WRITE, IN_MOVED_TO
listener = socket.create_server(("", 8000))
while True:
    exec(open("shop.py").read())
    print("loaded", flush=True)
    while changes not in select.select([changes, listener], [], [])[0]:
        with listener.accept()[0] as browser:
            browser.recv(65536)
            browser.sendall(b"HTTP/1.0 200 OK\r\n\r\n7 coffees cost %d" % price(7))
    os.read(changes, 65536)
"""

with wsfs.Client() as client, client.create(image="python:3.11-slim", memory_mib=256) as box:
    box.files.write("shop.py", SHOP)
    box.spawn(["python", "-c", SERVER]).read(wait=60)
    url = box.expose(8000).url

    def show(moment: str) -> None:
        print(f"{moment}: {httpx.get(url, timeout=60, trust_env=False).text}")

    show("at first")
    with box.fork() as one, box.fork() as two, box.fork() as three:
        passing = []
        for fork, fix in zip((one, two, three), FIXES, strict=True):
            fork.files.write("shop.py", SHOP.replace("coffees * 4", fix))
            print(*(change.patch for change in fork.diff(patch=True)), sep="", end="")
            if fork.exec(TEST).exit_code == 0:
                print("^ this one passes")
                passing.append(fork)
        merged = box.merge(passing[0])
    show("merged")

    box.restore(merged.kept)
    show("undone")
