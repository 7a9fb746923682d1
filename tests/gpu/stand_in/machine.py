"""The stand-in's state. Queued work runs only when something waits for it, so an early read gets stale bytes."""

import ctypes
import itertools
import threading
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

ALIGNMENT = 256
LEGACY_STREAM = 1
RUN_MS = 0.25


class Fault(Exception):
    """Ends a driver call with the status that it names."""


@dataclass
class Block:
    address: int
    bytes: np.ndarray
    gpu: int | None
    """None for pinned host memory."""


@dataclass
class Queue:
    gpu: int | None
    work: deque = field(default_factory=deque)
    recording: list | None = None
    recording_spoiled: bool = False


class Machine:
    def __init__(self, sms=(89,)):
        self.sms = sms
        self.is_jetson = False
        self.violations = []
        """What a real device would answer with undefined behaviour, and not with an error."""
        self.calls = Counter()
        self.loaded_with = {}
        self.downloads = []
        """The size of each copy to the host."""
        self.latest_args = {}
        self.fail = {}
        """By driver function or TensorRT method: the status or the logged error of its next call."""
        self.blocks = {}
        self.queues = {LEGACY_STREAM: Queue(None)}
        self.events = {}
        self.graphs = {}
        self.retained = Counter()
        self.live_contexts = 0
        self.initialised = False
        self.clock_ms = 0.0
        self.lock = threading.RLock()
        self._handles = itertools.count(0x1000)
        self._device_addresses = itertools.count(1 << 56, 1 << 32)  # no host can read these
        self._thread = threading.local()

    def note(self, name, args):
        self.calls[name] += 1
        self.latest_args[name] = args
        return self.fail.pop(name, None)

    def new_handle(self):
        return next(self._handles)

    @property
    def context_stack(self):
        return self._thread.__dict__.setdefault("stack", [])

    @property
    def gpu(self):
        if not self.context_stack:
            raise Fault("CUDA_ERROR_INVALID_CONTEXT")
        return self.context_stack[-1]

    def allocate(self, size, *, pinned):
        gpu = self.gpu
        if size <= 0:
            raise Fault("CUDA_ERROR_INVALID_VALUE")
        memory = np.full(size + ALIGNMENT, 0xA5, np.uint8)
        memory = memory[-memory.ctypes.data % ALIGNMENT :][:size]
        block = Block(memory.ctypes.data, memory, None) if pinned else Block(next(self._device_addresses), memory, gpu)
        self.blocks[block.address] = block
        return block.address

    def release(self, address, *, pinned):
        block = self.blocks.get(address)
        if not self.context_stack or block is None or pinned != (block.gpu is None):
            raise Fault("CUDA_ERROR_INVALID_VALUE")
        del self.blocks[address]
        block.bytes[:] = 0xDD

    def block_at(self, address):
        return next((b for b in self.blocks.values() if b.address <= address < b.address + b.bytes.size), None)

    def memory(self, address, size, *, on_device):
        """The bytes at an address. One that was freed, is too short or is on the wrong side is a violation."""
        block = self.block_at(address)
        if block is None and not on_device and 0 < address < 1 << 56:  # ordinary host memory
            return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        if block is None or on_device != (block.gpu is not None) or address + size > block.address + block.bytes.size:
            self.violations.append(f"bad access to {size} bytes of {'device' if on_device else 'host'} memory")
            return np.zeros(size, np.uint8)
        return block.bytes[address - block.address :][:size]

    def queue(self, stream):
        queue = self.queues.get(int(stream))
        if queue is None or queue.gpu not in (None, self.gpu):
            raise Fault("CUDA_ERROR_INVALID_HANDLE")
        return queue

    def submit(self, stream, work):
        queue = self.queue(stream)
        (queue.work if queue.recording is None else queue.recording).append(work)

    def drain(self, queue, until=lambda: False):
        if queue.recording is not None:
            queue.recording_spoiled = True
            raise Fault("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
        while queue.work and not until():
            queue.work.popleft()()

    def leaks(self):
        held = {
            "memory blocks": len(self.blocks),
            "streams": len(self.queues) - 1,
            "events": len(self.events),
            "graphs": len(self.graphs),
            "primary contexts": self.retained.total(),
            "pushed contexts": len(self.context_stack),
            "execution contexts": self.live_contexts,
        }
        return {kind: count for kind, count in held.items() if count}
