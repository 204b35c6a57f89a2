import torch

from loopdt.training.optimizer import AdamW, Group


def test_it_gives_the_weights_of_torchs_adamw_also_after_a_restore():
    torch.manual_seed(0)
    ours = {name: torch.nn.Parameter(torch.randn(5, 3)) for name in ("decayed", "fixed", "late")}
    theirs = {name: torch.nn.Parameter(each.detach().clone()) for name, each in ours.items()}
    groups = [
        Group({name: ours[name] for name in ("decayed", "late")}, weight_decay=0.1),
        Group({"fixed": ours["fixed"]}, lambda _: 0.02),
    ]
    reference = torch.optim.AdamW(
        [
            {"params": [theirs["decayed"], theirs["late"]], "weight_decay": 0.1},
            {"params": [theirs["fixed"]], "weight_decay": 0, "lr": 0.02},
        ],
        betas=(0.9, 0.95),
        fused=True,
    )
    state = {}
    for step in range(1, 7):
        (optimizer := AdamW(groups, 0.95)).restore(state)
        for name in list(ours)[: 2 if step < 3 else 3]:
            ours[name].grad = theirs[name].grad = torch.randn(5, 3)
        reference.param_groups[0]["lr"] = step / 100
        reference.step()
        optimizer.step(step / 100)
        state = optimizer.state()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert all(each.grad is None for each in ours.values())
