"""Functions and classes of `__main__`: by name if the callee has the same, and else by value."""

import sys
import textwrap
import types

import pytest

from callees import echo
from fresh_python import python, started, write
from gradwire import rpc
from jobs import LIMIT, free_url, joiner, run_job, run_processes

SERVER = """
    count = 0
    def bump():
        global count
        count += 1
        return count
"""


def new_main(script=None):
    main = types.ModuleType("__main__")
    if script:
        main.__file__ = script
    return main


def run_in_main(source):
    """As a script does it if `__main__` has a file, and else as a cell."""
    main = sys.modules["__main__"]
    exec(compile(textwrap.dedent(source), getattr(main, "__file__", "<cell>"), "exec"), vars(main))
    return main


def call(function, *args):
    return rpc.rpc_sync("w1", function, args)


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", new_main())
    return sys.modules["__main__"]


def run_scripts(driver, *scripts):
    """Each worker has run its script, a name and a text, before it joins."""
    join = joiner(len(scripts))

    def body(rank):
        name, source = scripts[rank]
        sys.modules["__main__"] = new_main(name)
        main = run_in_main(source)
        join(rank)
        if rank == 0:
            driver(main)
        rpc.shutdown()

    run_processes(len(scripts), body)


def test_cells_that_run_after_the_workers_have_started_take_effect(notebook):
    def driver():
        for factor in range(2, 6):
            run_in_main(f"def helper(x): return {factor} * x")
            if factor == 2:
                run_in_main("def outer(x): return helper(x)\nclass Model: run = lambda _: outer(1)")
            assert call(notebook.helper, 1) == call(notebook.outer, 1) == factor
            assert rpc.remote("w1", notebook.Model).rpc_sync().run() == factor
        assert type(call(notebook.Model)) is notebook.Model
        assert call(echo, notebook.outer) is notebook.outer

    run_job(driver)


def test_forked_workers_keep_state_until_a_cell_changes_what_they_have(notebook):
    run_in_main(SERVER)
    run_in_main("""
        SCALE, TABLE = 2, [1]
        def helper(): return 1
        def by_helper(): return helper()
        def by_constant(): return SCALE
        def by_object(): return TABLE[0]
        def itself(): return 1
        class Model:
            def run(self): return 1
    """)

    def driver():
        assert [call(notebook.bump), notebook.bump(), call(notebook.bump)] == [1, 1, 2]
        functions = [notebook.by_helper, notebook.by_constant, notebook.by_object]
        assert [*map(call, functions), call(notebook.itself)] == [1, 2, 1, 1]
        run_in_main("SCALE, TABLE = 7, [7]\ndef helper(): return 7\ndef itself(): return 7")
        run_in_main("Model.run = lambda self: 7")
        assert [*map(call, functions), call(notebook.itself)] == [7] * 4
        assert call(lambda model: model.run(), notebook.Model()) == 7
        assert call(notebook.bump) == 3

    run_job(driver)


def test_a_notebook_sends_what_is_decorated_or_generated(notebook, optimizers_imported):
    def driver():
        run_in_main("""
            import collections, dataclasses, enum, functools, torch
            from gradwire import rpc
            Point = collections.namedtuple("Point", "x")
            class Colour(enum.Enum): RED = 1
            class Refusal(Exception): pass
            @dataclasses.dataclass
            class Batch:
                size: int = 3
                @functools.cached_property
                def doubled(self): return 2 * self.size
            @functools.cache
            def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
            @rpc.functions.async_execution
            def later(): return rpc.rpc_async("w0", fibonacci, (10,))
            @torch.compile(backend="eager")
            def compiled(x): return shifted(x)
            SHIFT = 1
            def shifted(x): return x + SHIFT
            from torch.backends import cudnn
            def enabled(): return cudnn.enabled
            def refuse(): raise Refusal
        """)
        for value in (notebook.Point(1), notebook.Colour.RED, notebook.Batch()):
            back = call(echo, value)
            assert (type(back), back) == (type(value), value)
        assert call(getattr, notebook.Batch(), "doubled") == 6
        assert call(notebook.fibonacci, 10) == call(notebook.later) == 55
        assert call(notebook.compiled, notebook.torch.ones(())) == 2
        run_in_main("SHIFT = 2")
        assert call(notebook.compiled, notebook.torch.ones(())) == 3
        assert call(notebook.enabled) == notebook.enabled()
        with pytest.raises(notebook.Refusal):
            call(notebook.refuse)

    run_job(driver)


def test_a_global_that_cannot_go_along_is_explained(notebook):
    def driver():
        run_in_main("import threading\nlock = threading.Lock()\ndef locked(): return lock.locked()")
        with pytest.raises(RuntimeError, match="_thread.lock.*does not have locked.*globals"):
            call(notebook.locked)

    run_job(driver)


def test_another_script_lends_only_the_definitions_that_are_the_same():
    both = SERVER + "    class Shared: pass\n    def scaled(): return SCALE\n"
    client = """
    SCALE, heard = 1, []
    def clash(): return "client"
    def only_here(): return bump()
    def hear(word): heard.append(word)
    """
    server = """
    SCALE = 2
    def clash(): return "server"
    class Secret:
        def tell(self): return SCALE
    """

    def driver(main):
        assert [call(main.bump), call(main.only_here), call(main.bump)] == [1, 2, 3]
        assert (call(main.clash), call(main.scaled)) == ("client", 1)
        call(rpc.rpc_sync, "w0", main.hear, ("back",))
        assert main.heard == ["back"]
        assert call(lambda: sys.modules["__main__"].Secret()).tell() == 2
        assert type(rpc.remote("w1", main.Shared).to_here()) is main.Shared

    run_scripts(driver, ("client.py", both + client), ("server.py", both + server), ("idle.py", ""))


def test_the_globals_of_the_same_script_stay_where_they_are():
    source = """
        class Unsendable:
            def __reduce__(self): raise SystemExit("a global was pickled")
        state = Unsendable()
        def who(): return RANK if state else None
    """

    def driver(main):
        assert call(main.who) == call(lambda: main.who()) == call(lambda f: f(), main.who) == 1

    scripts = [("train.py", f"{source}\n        RANK = {rank}") for rank in range(2)]
    run_scripts(driver, *scripts, ("other.py", ""))


JOIN = """
    import multiprocessing, sys, threading
    from gradwire import rpc

    def join(rank):
        options = rpc.Options(init_method=sys.argv[1])
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
"""


def test_a_spawned_worker_has_all_but_what_is_under_the_guard(tmp_path):
    source = """
    class Shared: pass

    def late():
        global Late
        class Late:
            def name(self): return "late"
        return Late()

    def serve():
        join(1)
        rpc.shutdown()

    if __name__ == "__main__":
        def guarded(): return 10 * bump()
        class Guarded(Shared): pass

        child = multiprocessing.get_context("spawn").Process(target=serve)
        child.start()
        join(0)
        print([rpc.rpc_sync(1, f) for f in (bump, guarded, bump)], count)
        print([type(rpc.rpc_sync(1, kind)) is kind for kind in (Shared, Guarded)])
        print(rpc.rpc_sync(1, late).name())
        rpc.shutdown()
        child.join()
    """
    output, _ = python(write(tmp_path, JOIN + SERVER + source), free_url())
    assert output == "[1, 20, 3] 0\n[True, True]\nlate\n"


def test_a_script_may_go_on_defining_after_it_has_joined(tmp_path):
    source = """
    class Unsendable:
        def __reduce__(self): raise SystemExit("a global was pickled")
    if __name__ == "__main__":
        state = Unsendable()
        def guarded(): return rank if state else None
    if rank < 2:
        lock, seen = threading.Lock(), []
        def locked():
            with lock:
                return rank
        def note():
            seen.append(rank)
            return seen
    if rank == 0:
        def only_here(): return rank
    rpc.barrier()
    if rank == 1:
        sys.exit(rpc.shutdown())
    def last(): return rank
    print([rpc.rpc_sync(1, f) for f in (bump, bump, guarded, locked, note, note, only_here, last)])
    rpc.shutdown()
    """
    script = write(tmp_path, JOIN + "    join(rank := int(sys.argv[2]))\n" + SERVER + source)
    url = free_url()
    with started(script, url, "1") as server:
        assert python(script, url, "0")[0] == "[1, 2, 1, 1, [1], [1, 1], 0, 0]\n"
        assert server.wait(LIMIT) == 0
