stages:
  - model: models.py:Model
  - {model: models.py:Model, generate: {max_steps: 1}}
