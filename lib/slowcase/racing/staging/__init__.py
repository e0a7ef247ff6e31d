"""What the calls of a race work on: inputs, models and random state, put back before each call.

`stage` is the way in. For one case it holds the plain `inputs`, the `state` of models and optimizers, and the
`randomness`. The first two keep their copies in a `snapshot`, and are put back in the memory that they had.
`calling` decides how a function gets its arguments and its backward pass, and `answers` names what a call
returned and changed. `trees` opens nested values, and `arrays` shows torch's, CuPy's and NumPy's arrays alike
as tensors.

Nobody declares which objects a function uses, so its first call is watched. `first_uses` announces each
object before the call can change it, `sightings` sorts those into `uses` and Python's own `variables`, and
`keeper` saves them.
"""
