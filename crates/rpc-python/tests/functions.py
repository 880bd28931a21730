"""The functions and values that several topics call."""

import threading
import weakref

import torch

gate = threading.Event()
log = []
alive = weakref.WeakSet()


def open_gate():
    gate.set()


def note(entry):
    log.append(entry)


def read_log():
    return log


def note_after_gate(entry):
    gate.wait()
    log.append(entry)


def fail(text):
    raise KeyError(text)


class Tracked:
    def __init__(self):
        alive.add(self)
        self.layer = torch.nn.Identity()

    @classmethod
    def count(cls):
        return len(alive)
