"""The two store methods that keep the GIL while they wait for an answer, which this process's relay needs to bring it.

On a relayed store they run in a short-lived child process, which has a GIL of its own.
"""

import functools
import os
import pickle
import signal
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import Store, TCPStore
from torch.distributed import DistStoreError

from distcomm.runtime import work


def divert(relay_port: int) -> None:
    """PyTorch wraps a store in its own C++ classes, so the methods are replaced on their base class."""
    for name in "list_keys", "queue_len":
        setattr(Store, name, _diverted(getattr(Store, name), relay_port))


def _diverted(method: Callable[..., Any], relay_port: int) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(store: Store, *args: Any, **kwargs: Any) -> Any:
        client = getattr(store, "_underlying_non_prefix_store", store)
        if work.forked or not isinstance(client, TCPStore) or client.port != relay_port:
            return method(store, *args, **kwargs)
        store.num_keys()  # The child has another connection, so this one's earlier writes must arrive first.
        return _in_child(lambda: method(store.clone(), *args, **kwargs))  # type: ignore[attr-defined]

    return call


def _in_child(call: Callable[[], Any]) -> Any:
    reader, writer = os.pipe()
    with open(reader, "rb") as answers, open(writer, "wb") as answer:
        if not (child := os.fork()):
            try:
                try:
                    pickle.dump((call(), None), answer)
                except Exception as failure:
                    pickle.dump((None, failure), answer)
                answer.flush()
            finally:
                os._exit(0)
        answer.close()
        try:
            result, error = pickle.load(answers)
        except EOFError:
            raise DistStoreError("the process that was to ask the store ended without an answer") from None
        finally:
            os.kill(child, signal.SIGKILL)  # After Ctrl-C it may still be waiting.
            os.waitpid(child, 0)
    if error:
        raise error
    return result
