PYTHON ?= python3

# A short run that learns in minutes. The script's own defaults are the paper's, and take hours.
QUICK = --exp-name quick --total-timesteps 100k --history-length 1 --learning-rate 1e-3 \
	--learning-starts 2k --exploration-steps 20k --target-network-frequency 500 \
	--eval-frequency 10k --eval-steps 10k

.PHONY: run test lint

run: .venv/installed
	@echo "To watch the curves: .venv/bin/tensorboard --logdir runs"
	OMP_NUM_THREADS=1 .venv/bin/python dqn_oni_minatar.py $(QUICK) $(ARGS)
	@echo "To see the curves: .venv/bin/tensorboard --logdir runs"

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest

lint: .venv-dev/installed
	.venv-dev/bin/ruff check
	.venv-dev/bin/ruff format --check
	.venv-dev/bin/mypy

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -r requirements.txt
	touch $@

.venv-dev/installed: requirements.txt requirements-dev.txt experiments/requirements.txt
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/python -m pip install -r requirements-dev.txt
	touch $@
