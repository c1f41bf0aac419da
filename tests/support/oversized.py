"""One spec past each limit."""

DOUBLING = "\n".join(f"let a{n + 1} = a{n} → a{n}" for n in range(60))
NESTED_LISTS = "\n".join(f"let a{n + 1} = [a{n}, a{n}]" for n in range(60))

OVERSIZED = {
    "file size": "[8] → Tanh #" + "x" * 1_000_000,
    "tokens": "[8]" + "→DO" * 110_000,
    "brackets": "[8] → " + "(" * 50_000 + "Tanh" + ")" * 50_000,
    "long sum": "[8] → Linear(" + "1 + " * 50_000 + "1)",
    "long literal": "[8] → Linear(" + "9" * 100_000 + ")",
    "power": "[8] → Linear(9^(9^(9^9)))",
    "product": "let f(n) = n * n\nnet N = [8] → Linear(f(f(f(f(f(f(f(9))))))))",
    "growing map": "1×8×8 → Up(1000)^100",
    "repeat": "[8] → ((FC(8)^1000)^1000)^1000",
    "empty repeat": "[8] → ((Id if false)^100000)^100000",
    "blocks": "block A = Tanh → Tanh\nblock B = A^1000\nblock C = B^1000\nnet N = [8] → C^1000",
    "doubling": f"let a0 = Tanh\n{DOUBLING}\nnet N = [8] → a60",
    "nested lists": f"let a0 = 1\n{NESTED_LISTS}\nnet N = [8] → Tanh if a60 == a60",
    "range": "[8] → [Tanh for i in range(10^12)]",
    "list product": "[8] → Linear(len([1] * 10^12))",
    "loops": "[8] → Linear(sum(1 for i in range(9999) for j in range(9999) if false))",
    "sums": "let xs = range(99999)\nnet N = [8] → Linear(len([sum(xs) for i in xs]))",
    "block recursion": "block A(n) = FC(8) → A(n + 1)\nnet N = [8] → A(0)",
    "function recursion": "let f(n) = f(n + 1)\nnet N = [8] → Linear(f(0))",
    "branching function": "let f(n) = f(n - 1) + f(n - 1) if n > 0 else 1\nnet N = [8] → Linear(f(50))",
    "branching blocks": "block A(n, i) = DO → (A(n - 1, 2 * i) → A(n - 1, 2 * i + 1)) if n > 0\n"
    "net N = [8] → A(40, 0)",
    "wide recursion": "block A(n) = DO^90000 → A(n + 1)\nnet N = [8] → A(0)",
    "comparisons": "let xs = range(99999)\nnet N = [8] → Linear(len([xs == xs for i in xs]))",
    "recurrent layers": "Seq(4, 8) → LSTM(8, layers=10^9)",
    "arange": "[4] → (x * sum(arange(10^12), axis=0))",
    "one_hot": "[4] → (x * sum(one_hot(arange(4), 10^12), axis=1))",
    "axes of a Param": "[4] → (x * w) where w = Param([1] * 1000, 0)",
    "new axes": "[4] → x[" + "none, " * 5000 + "0]",
    "repeated axes": '[4] → (x * (arange(4) → Rearrange("a → b c a", b=10^9, c=10^9)))',
    "pieces": "[10^6] → split(x, 10^6)[0]",
    "outer product": "[4] → (x[0] * (v[:, none] * v[none])) where v = arange(10^6)",
    "product within einsum": '[4] → (x * einsum("a, b, a, b →", v, v, v, v)) where v = arange(10^6)',
    "constants": "\n".join(f"let a{n + 1} = a{n} + 1" for n in range(5000))
    + "\nlet a0 = 1\nnet N = [8] → Linear(a5000)",
}
