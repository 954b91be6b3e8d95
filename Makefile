PYTHON ?= python3

# A short run that learns in minutes. The script's own defaults are the paper's, and take hours.
QUICK = --exp-name quick --total-timesteps 250k --history-length 1 --exploration-steps 60k \
	--learning-rate 2e-3 --adam-eps 1e-8 --batch-size 128 --train-frequency 16 \
	--target-network-frequency 1k --eval-frequency 25k --eval-steps 10k

.PHONY: run install test lint

run: .venv/minatar
	@echo "To watch the curves: .venv/bin/tensorboard --logdir runs"
	.venv/bin/python dqn_oni_minatar.py $(QUICK) $(ARGS)
	@echo "To see the curves: .venv/bin/tensorboard --logdir runs"

install: .venv/minatar
	.venv/bin/python -m pip install -r experiments/requirements.txt

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal -rsfE

lint: .venv-dev/installed
	.venv-dev/bin/ruff check
	.venv-dev/bin/ruff format --check
	.venv-dev/bin/mypy

.venv/minatar: requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --constraint requirements.txt --editable ".[minatar]"
	touch $@

.venv-dev/installed: requirements*.txt experiments/requirements.txt experiments/speed/requirements.txt
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/python -m pip install -r requirements-dev.txt
	touch $@
