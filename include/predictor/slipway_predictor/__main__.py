from slipway_predictor.cli import main

main()
