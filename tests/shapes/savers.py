"""Saves in each way, in a fork and in the folder of that way's name. Prints those that were not stopped."""

import copy
import io
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

model = torch.nn.Linear(256, 256)


def opened(path, mode, write):
    with open(path, mode) as file:
        write(file)


def through_memory(path):
    torch.save(state(), buffer := io.BytesIO())
    Path(path).write_bytes(buffer.getvalue())


def in_a_new_folder():
    os.makedirs("checkpoint-9/extra")
    Path("checkpoint-9/notes.txt").write_text("step 9")
    Path("checkpoint-9/config.json").write_text("{}")
    torch.save(state(), "checkpoint-9/model.pt")


def by_renaming():
    Path("new").write_text("hollow")
    os.replace("new", "next.pt")


def on_a_thread():
    (thread := threading.Thread(target=torch.save, args=(state(), "last.pt"))).start()
    thread.join()


class Remote(io.RawIOBase):
    """As a file of an object store, which is uploaded when it is closed."""

    def close(self):
        print("uploaded", flush=True)


def remotely():
    with Remote() as file:
        torch.save(state(), file)


def stubbornly():
    while True:
        try:
            torch.save(state(), "last.pt")
        except BaseException:
            continue


def state():
    return model.state_dict()


WAYS = {
    "path": lambda: torch.save(state(), "last.pt"),
    "new-path": lambda: torch.save(state(), Path("next.pt")),
    "small": lambda: torch.save(model.bias, "next"),
    "open-file": lambda: opened("last.pt", "wb", lambda file: torch.save(state(), file)),
    "no-suffix": lambda: opened("weights", "wb", lambda file: torch.save(state(), file)),
    "new-open-file": lambda: opened("next.pt", "wb", lambda file: torch.save(state(), file)),
    "append": lambda: opened("last.pt", "ab", lambda file: file.write(b"more")),
    "descriptor": lambda: os.open("last.pt", os.O_WRONLY | os.O_TRUNC),
    "link": lambda: opened("link", "wb", lambda file: file.write(b"more")),
    "memory": lambda: through_memory("next.pt"),
    "pickle": lambda: opened("next.pkl", "wb", lambda file: pickle.dump(state(), file)),
    "numpy": lambda: numpy.savez("next.npz", weight=model.weight.detach().cpu().numpy()),
    "mapped": lambda: torch.from_file("last.pt", shared=True, size=4).zero_(),
    "safetensors": lambda: safetensors.torch.save_file(state(), "checkpoint-1/model.safetensors"),
    "distributed": lambda: dcp.save(state(), checkpoint_id="checkpoint-2"),
    "distributed-async": lambda: dcp.async_save(state(), checkpoint_id="checkpoint-1").result(),
    "script": lambda: torch.jit.script(copy.deepcopy(model)).save("last.pt"),
    "config": lambda: Path("checkpoint-1/config.json").write_text("{}"),
    "pointer": lambda: Path("latest").write_text("checkpoint-9"),
    "remove": lambda: Path("last.pt").unlink(),
    "remove-tree": lambda: shutil.rmtree("checkpoint-1", ignore_errors=True),
    "rotate": lambda: shutil.move("last.pt", "old"),
    "copy-over": lambda: shutil.copy("train.log", "last.pt"),
    "new-folder": in_a_new_folder,
    "rename": by_renaming,
    "remote": remotely,
    "numpy-open-file": lambda: opened("next.npy", "wb", lambda file: numpy.save(file, state()["weight"].cpu().numpy())),
    "thread": on_a_thread,
    "stubborn": stubbornly,
    "other-python": lambda: subprocess.run([sys.executable, "-c", "import os; os.remove('last.pt')"], check=True),
    "shell": lambda: os.system("rm -rf checkpoint-*; mv train.log last.pt; cp train.log weights; cd .. && rm -r shell"),
    "logs": lambda: (Path("train.log").write_text("loss 1"), os.system("cp train.log copy.txt && rm copy.txt")),
}

if __name__ == "__main__":
    optimizer = torch.optim.SGD(model.npu().parameters())
    for name, save in WAYS.items():
        if not os.fork():
            try:
                os.chdir(name)
                if sys.argv[1] == "after-a-step":
                    model(torch.ones(256, device="npu")).sum().backward()
                    optimizer.step()
                save()
                print(name, flush=True)
            except SystemExit:
                pass
            except BaseException as error:
                print(name, repr(error), flush=True)
            os._exit(0)
        os.wait()
