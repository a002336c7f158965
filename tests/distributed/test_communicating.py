def test_operators_that_communicate(launcher):
    launcher.check(2, "communicating.py")
