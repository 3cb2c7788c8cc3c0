from slipway_predictor.inspection.cli import main

main()
