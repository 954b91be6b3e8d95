r"""Our Atari script with Dopamine's games, to check it against the returns that Dopamine published.

python experiments/dopamine.py --env-id ALE/Breakout-v5 --no-oni --learning-rate 6.25e-5 \
    --adam-eps 1.5e-4 --exploration-steps 270k --total-timesteps 750k
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import build_on

dqn = build_on("dqn_oni_atari.py", __file__)
Base: Any = dqn.Game


class Game(Base):
    def reset(self) -> None:
        """With no no-ops."""
        self.ale.reset_game()
        self.obs = np.stack(
            [self.shrink(self.ale.getScreenGrayscale())[None]] * self.history_length
        )
        self.score, self.length, self.over = 0.0, 0, False

    def step(self, action: int) -> tuple[float, bool]:
        """A lost life does not end the bootstrap."""
        reward, _ = super().step(action)
        return reward, self.ale.game_over()


dqn.Game = Game

if __name__ == "__main__":
    dqn.main()
