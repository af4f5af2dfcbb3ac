"""A DTensor that one rank logs while the other takes no part."""

import pytest

pytest.importorskip("torch.distributed.tensor")


def test_a_dtensor_is_checked_without_the_other_ranks(script):
    done = script("""
        import datetime, math, os, warnings
        import torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
        import pipestats as ps
        from pipestats.monitors.recorder import number

        rank = 0 if os.fork() else 1
        store, timeout = dist.FileStore("store", 2), datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
        mesh = init_device_mesh("cpu", (2,))
        if rank:
            store.wait(["done"])
            os._exit(0)

        def check(value, placement):
            local = torch.tensor(value, requires_grad=True)
            loss = DTensor.from_local(local, mesh, [placement], run_check=False)
            with warnings.catch_warnings(record=True) as caught:
                with ps.Run([ps.TerminateOnNaN()], sync_ranks=False) as run:
                    for _ in run.steps(range(3)):
                        run.log(loss=loss)
            print(run.global_step, len(caught), number(loss), ps.count_nonfinite(loss).path)

        check(2.0, Replicate())
        check(math.nan, Replicate())
        check(2.0, Partial())
        check(math.nan, Partial("avg"))
        check([0, math.inf], Shard(0))
        check(-math.inf, Partial("max"))
        store.set("done", "")
        os.wait()
    """)
    assert done.stdout.splitlines() == [
        "3 0 2.0 None",
        "1 0 nan to_local()",
        "3 0 None None",
        "1 0 None to_local()",
        "1 0 None to_local()[1]",
        "3 1 None None",
    ]
