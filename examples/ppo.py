"""Train a Normal and a Categorical policy with PPO, eagerly and graphed, and compare the loss curves.

python examples/ppo.py    # on the GPU if there is one, else on the rehearsal backend

Each episode has one step: the agent sees a point, and is rewarded for aiming at it, or for naming its quadrant.
"""

import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

import graphreplay as gr

ROLLOUTS, EPOCHS, EPISODES, CLIP = 125, 4, 256, 0.2
DEVICE, BACKEND = ("cuda", "cuda") if torch.cuda.is_available() else ("cpu", "rehearsal")


def mlp(outputs):
    return nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Aiming(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.log_spread = mlp(2), mlp(1), nn.Parameter(torch.zeros(2))

    def policy(self, points):
        # Validation would make each replay wait for the GPU.
        normal = Normal(self.actor(points), self.log_spread.exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)

    def act(self, policy):
        return policy.rsample()  # sample() would wait too, to check the standard deviation

    def reward(self, points, actions):
        return -(actions - points).square().sum(1)


class Naming(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(4), mlp(1)

    def policy(self, points):
        return Categorical(logits=self.actor(points), validate_args=False)

    def act(self, policy):
        return policy.sample()

    def reward(self, points, actions):
        return (actions == 2 * (points[:, 0] > 0) + (points[:, 1] > 0)).float()


def train(kind, wrap):
    torch.manual_seed(0)
    agent = kind().to(DEVICE)
    optimizer = gr.capturable(torch.optim.Adam(agent.parameters(), 3e-3))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, ROLLOUTS * EPOCHS)

    @wrap
    @torch.no_grad()
    def collect():
        points = torch.randn(EPISODES, 2, device=DEVICE)
        policy = agent.policy(points)
        actions = agent.act(policy)
        rewards = agent.reward(points, actions)
        advantages = rewards - agent.critic(points)[:, 0]
        return points, actions, policy.log_prob(actions), rewards, advantages / (advantages.std() + 1e-8)

    @wrap
    def update(points, actions, old_log_probs, rewards, advantages):
        policy = agent.policy(points)
        ratios = (policy.log_prob(actions) - old_log_probs).exp()
        gain = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        value_loss = (agent.critic(points)[:, 0] - rewards).square().mean()
        loss = 0.5 * value_loss - gain - 0.01 * policy.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    losses, mean_rewards = [], []
    for _ in range(ROLLOUTS):
        rollout = collect()
        mean_rewards.append(rollout[3].mean())
        for _ in range(EPOCHS):
            losses.append(update(*rollout))
            schedule.step()
    return (collect, update), torch.stack(losses), mean_rewards


def main():
    for kind in (Aiming, Naming):
        _, plain_curve, _ = train(kind, lambda function: function)
        wrappers, curve, rewards = train(kind, gr.graphed(backend=BACKEND))
        print(f"{kind.__name__}: mean reward {rewards[0]:.2f} to {rewards[-1]:.2f}")
        for report in map(gr.report, wrappers):
            print(report)
            if report.captures != 1 or report.eager_calls > 3:
                raise SystemExit(f"{report.name}() did not replay.")
        if not torch.equal(curve, plain_curve):
            raise SystemExit(f"The loss curves differ by up to {(curve - plain_curve).abs().max():.1e}.")
        print(f"All {len(curve)} losses equal the plain ones exactly.\n")


if __name__ == "__main__":
    main()
