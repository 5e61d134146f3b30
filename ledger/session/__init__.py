"""The life of one loader: start-up, saving and loading, and its end. It puts the other parts together.

The session makes the parts that drive it. Each is given what it uses, and none calls the session back.
"""
