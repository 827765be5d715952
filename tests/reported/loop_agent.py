"""Q-learning with an environment, a replay buffer and a target network (pfrl 155, ray 8151, serl 26).
`gym` takes Gymnasium's vector environment, and `async` runs that in processes of its own.
`tuned` learns a temperature with an optimizer of its own, as soft actor-critic does."""

import collections
import copy
import random

import numpy as np
import torch
from lean import MODE, bits, fault, finish, mlp
from torch import nn

import hpcjobs


class Corridor:
    def reset(self, seed=None):
        self.draw = np.random.default_rng(seed) if seed is not None else self.draw
        self.state, self.age = self.draw.normal(0, 0.1, (2, 4)).astype("float32"), 0
        return self.state.copy(), {}

    def step(self, actions):
        self.state[:, 0] += (actions - 0.5) * 0.2 + self.draw.normal(0, 0.02, 2)
        self.age += 1
        rewards, done = -abs(self.state[:, 0]), np.full(2, self.age == 9)
        return self.reset()[0] if self.age == 9 else self.state.copy(), rewards, done, done, {}


if "gym" in MODE:
    import gymnasium

    env = gymnasium.wrappers.vector.NormalizeObservation(
        gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="async" if "async" in MODE else "sync")
    )
else:
    env = Corridor()
torch.manual_seed(0), random.seed(0)
critic = mlp(4, 2, 0)
target, memory = copy.deepcopy(critic), collections.deque(maxlen=40)
optimizer = torch.optim.Adam(critic.parameters(), 0.01)
log_heat = torch.zeros(1, requires_grad=True)
heat_optimizer = torch.optim.Adam([log_heat], 0.05)
seen, _ = env.reset(seed=1)
loop = hpcjobs.context().loop(model=critic, optimizer=optimizer)
for step in loop.steps(60):
    fault(step + 1)
    with torch.no_grad():
        choice = torch.distributions.Categorical(logits=critic(torch.tensor(seen).float()) / log_heat.exp())
    actions = choice.sample().numpy()
    after, rewards, ended, _, _ = env.step(actions)
    memory.extend(zip(seen, actions, rewards, after, ended, strict=False))
    seen = after
    if step < 8 or step % 2:
        continue
    s, a, r, s2, end = (
        torch.tensor(np.array(each)).float() for each in zip(*random.sample(list(memory), 8), strict=False)
    )
    goal = r + 0.9 * (1 - end) * target(s2).detach().max(1).values
    optimizer.zero_grad()
    nn.functional.mse_loss(critic(s).gather(1, a.long()[:, None])[:, 0], goal).backward()
    optimizer.step()
    if "tuned" in MODE:
        heat_optimizer.zero_grad()
        (log_heat * (choice.entropy().mean() - 0.3)).sum().backward()
        heat_optimizer.step()
    if step % 10 == 0:
        target.load_state_dict(critic.state_dict())
finish(critic, target=bits(target), heat=log_heat.item())
