# Keys and their defaults are in runner/config/; docs/keys.md lists them.
defaults:
  - schema
  - model: gpt
  - ddp: torch
  - precision: fp32
  - launcher: local
  - override hydra/launcher: lockstep
  - override hydra/sweeper: grid
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  # The runner keeps its own files in run_dir, so Hydra writes none of its own.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${run_dir}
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
