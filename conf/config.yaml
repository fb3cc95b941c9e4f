# Keys and their defaults are in runner/config/; docs/keys.md lists them.
defaults:
  - schema
  - model: gpt
  - objective: lm
  - ddp: torch
  - precision: auto
  - launcher: local
  - override hydra/launcher: lockstep
  - override hydra/sweeper: grid
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  # Hydra writes no files of its own. A folder that a user sets here becomes the default run_dir
  # (runner/cli/run_dir.py).
  output_subdir: null
  run:
    dir: ${hydra_run_dir:}
  sweep:
    dir: ${run_dir}
    subdir: .
  job:
    name: runner
  help:
    app_name: Lockstep
    template: |
      Lockstep trains language models so that any layout gives the same run.

        python -m runner +exp=gpt_tp2_pp2                  a small GPT on four local processes
        python -m runner +exp=gpt_tp2_pp2 optim.lr=3e-4    override any key below
        python -m runner +exp=gpt_tp2_pp2 --cfg job        show the config and stop
        python -m runner -m +exp=gpt_tp2_pp2 seed=1,2      a sweep; launcher=slurm submits it

      == Tasks (task=NAME) ==

      ${help.tasks:}

      == Experiments (+exp=NAME) and groups (GROUP=NAME) ==

      $APP_CONFIG_GROUPS
      == Keys, with their defaults (--cfg job shows this command's values) ==

      ${help.keys:}

      --hydra-help lists Hydra's own flags.
