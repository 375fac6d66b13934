"""`python train.py --help` lists the flags."""

from keras_adv_main import main

if __name__ == "__main__":
    raise SystemExit(main("train"))
