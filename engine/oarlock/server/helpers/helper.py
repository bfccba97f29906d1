"""The life of one helper: it answers calls, one at a time, under limits that the kernel enforces."""

import os
import resource
import signal
import socket
import traceback

import psutil
from msgspec import Raw, msgpack

from oarlock.server.errors import BadRequest
from oarlock.server.helpers.calls import LENGTH, Call, Refusal, Reply, perform


def serve(connection: socket.socket, memory_bytes: int) -> None:
    limit = psutil.Process().memory_info().data + memory_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # libraries quote their input in warnings and panics
    reader, decoder = os.fdopen(connection.fileno(), "rb", closefd=False), msgpack.Decoder(Call)
    _send(connection, str(os.getpid()).encode())
    while header := reader.read(LENGTH.size):
        call = decoder.decode(reader.read(*LENGTH.unpack(header)))
        # SIGPROF ends the process, even in native code. It counts CPU time, so a busy machine refuses nobody.
        signal.setitimer(signal.ITIMER_PROF, call.deadline_s)
        reply = msgpack.encode(_answer(call))
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(connection, reply)
        del call, reply  # an idle helper holds no image


def _send(connection: socket.socket, frame: bytes) -> None:
    connection.sendall(LENGTH.pack(len(frame)) + frame)


def _answer(call: Call) -> Reply:
    try:
        return Reply(result=Raw(msgpack.encode(perform(call))))
    except BadRequest as error:
        return Reply(refusal=Refusal(error.message, error.param))
    except MemoryError:
        os._exit(1)  # as native code does
    except Exception as error:
        # The exception's text is left out: it may quote a prompt, and faults are logged.
        return Reply(fault="".join([*traceback.format_tb(error.__traceback__), type(error).__name__]))
