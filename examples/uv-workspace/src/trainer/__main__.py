import einops
import tokens

print(tokens.VOCABULARY_SIZE, "tokens, with", einops.__file__)
