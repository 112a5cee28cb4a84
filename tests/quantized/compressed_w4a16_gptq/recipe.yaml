default_stage:
  default_modifiers:
    GPTQModifier:
      targets: ['re:.*down_proj']
      ignore: []
      scheme: W4A16
      bypass_divisibility_checks: false
      requires_calibration_data: true
      block_size: 128
      dampening_frac: 0.01
      batched_quantization: auto
