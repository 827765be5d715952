"""A script without torch that runs for as long as a test wants it to."""

# It records where it runs, kills itself on the host $FLAKY, and otherwise waits for a stop or the file `go`.
WAITER = """\
import json, os, pathlib, signal, socket, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
out, host = pathlib.Path(os.environ["OUT"]), socket.gethostname()
(out / f"{os.environ['HPCJOBS_ATTEMPT']}-{host}").write_text(json.dumps(dict(os.environ)))
if host == os.environ.get("FLAKY"):
    os.kill(os.getpid(), 9)
while not (out / "go").exists():
    time.sleep(0.1)
"""


def until_on(run, attempt, *hosts):
    run.until(lambda: all((run.out / f"{attempt}-{host}").exists() for host in hosts), f"attempt {attempt} on {hosts}")


def finish(run):
    (run.out / "go").touch()
    return run.wait()
