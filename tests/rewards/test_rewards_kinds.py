"""Kinds of mathematical answer. The labels are model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.rewards import math_reward, unreadable_golds, vote_labels

# A gold, answers that equal it, and answers that do not.
KINDS = [
    ("007", ["7", "07", "7.0", r"\textbf{7}", "seven"], ["70", "-7", r"\text{not } 7", r"\text{less than } 7", "7!"]),
    (27.0, ["27", "(27)", "x = 27", r"27^\circ", r"\textbf{(C)}\ 27"], ["27.01", "27, 28", "2 7"]),
    (
        "5",
        ["5 cm", "5cm", r"\$5", r"5 \text{ eggs a day}", "So, she has 5 eggs"],
        ["2(3)", "5c", "5 t", "5 or 6", "2 3"],
    ),
    (
        "4.5e33",
        [r"4.5 \times 10^{33} \mathrm{~erg/s}", r"45\cdot10^{32}", "4.5 x 10^{33}"],
        ["4.5", "4.6e33", "4.5e-33"],
    ),
    ("1e-5", ["10^{-5}", r"\frac{1}{100000}"], ["0", "1.1e-5", "e-5"]),
    ("9.8", [r"9.80\,\mathrm{m/s^2}", r"9.8 \text{ m}\,\text{s}^{-2}", r"g \approx 9.8", "9.8 m/s^2"], ["9.81", "10"]),
    (r"\frac{1}{3}", ["0.333333", r"0.\overline{3}", r"\tfrac13", r"\frac13 \approx 0.33", "1:3"], ["0.33", "3"]),
    ("1500000", ["1.5 million", "1,500,000", "1 500 000", r"1{,}500{,}000"], ["1.5", "1,500"]),
    (r"137 \frac{1}{2}", ["137.5", "137 1/2", "275/2"], ["68.5"]),
    ("Yes", [r"\text{yes}", "True", r"\text{Yes, it converges}"], ["No", "Yes or No", "Yes/No", "1"]),
    ("False", [r"\textbf{False}", "No."], ["True", "0", r"\text{No solution}"]),
    (r"\text{(C)}", ["C", "(C)", r"\text{C}", r"\textbf{(C) } 12"], ["B", "C, D", r"\text{(B)}"]),
    (r"\text{east}", ["East", r"\mathrm{east}"], ["seat", "east or west", r"\text{north east}"]),
    (r"\text{does not exist}", ["Does not exist"], [r"\text{does exist}"]),
    ("3120_4", ["3120_{4}", "(3120)_4", "3120"], ["3120_5", "216", "3121_4"]),
    (r"25\%", ["25", "0.25", "25 percent", r"\frac14"], [r"0.25\%", "2500"]),
    ("0.6", [r"60\%"], [r"0.6\%", "60"]),
    (r"15\mbox{ cm}^2", ["15", r"15 \text{ square centimeters}"], [r"15 \text{ m}^2", "225"]),
    (r"4:30 \text{ p.m.}", ["4:30", "04:30 \\text{ PM}"], ["2:15"]),
    ("$69$,$84$", ["84, 69", r"69 \text{ and } 84", r"\{69, 84\}", "n=69, n=84"], ["69", "69, 84, 85", "(69, 84)"]),
    ("100,200", ["100200", "200, 100"], ["100"]),
    ("1, 1, 2", ["2, 1, 1"], ["1, 2, 2", "1, 2"]),
    (r"1 \pm \sqrt{19}", [r"1-\sqrt{19}, 1+\sqrt{19}", r"x = 1 \pm \sqrt{19}"], [r"1+\sqrt{19}"]),
    ("(1,1), (3,2)", ["(3,2),(1,1)", r"(x,y) \in \{(1,1),(3,2)\}", "(x,y)=(1,1),(3,2)"], ["(1,1),(2,3)", "1,1,3,2"]),
    ("(3,-1)", ["x=3, y=-1", "3, -1", r"\langle 3, -1 \rangle"], ["(-1,3)", "-1, 3", "[3,-1]", "3"]),
    ("x=1, y=2", ["y=2, x=1", "(1,2)", "1, 2"], ["x=2, y=1", "2, 1"]),
    ("(3,4]", [r"3 < x \leq 4", r"4 \ge x > 3", r"\{x \mid 3<x\le 4\}"], ["[3,4]", "(3,4)", "3<x<4"]),
    (r"k \geqslant 2", [r"[2, +\infty)", r"2 \le k", "k >= 2"], [r"2k \ge 4", "k > 2", "2", r"k \le 2", "k = 2"]),
    (
        r"(-\infty, 2) \cup (3, \infty)",
        [r"(3,\infty)\cup(-\infty,2)", r"x<2 \text{ or } x>3", r"\mathbb{R} \setminus [2,3]"],
        ["(2,3)", r"(-\infty,2]\cup(3,\infty)", r"(3,\infty)"],
    ),
    (r"(-\infty, 0) \cup\{1\}", [r"a<0 \text{ or } a=1"], [r"(-\infty,0)", r"a<0 \text{ or } a=2"]),
    (r"\mathbb{R}", [r"(-\infty, \infty)"], [r"\mathbb{Z}", r"(0, \infty)"]),
    (r"\emptyset", [r"\varnothing"], ["0"]),
    (r"\infty", [r"+\infty", r"\text{infinity}"], [r"-\infty", r"\frac{1}{0}"]),
    ("5x - 7y + 4 = 0", ["7y = 5x + 4", r"y = \frac{5x+4}{7}", "-10x+14y=8"], ["5x-7y=4", "0", "0=0", "5x-7y+4"]),
    ("0", ["x = 0", "-0"], [r"\sin \pi", "x + y - 1 = 0", "10^{-30}"]),
    ("y = 2x + 3", ["3 + 2x", "f(x) = 2x+3", "y - 3 = 2x"], ["x = 2y + 3", "z = 2x+3"]),
    ("f(x)=x, f(x)=2-x", [r"f(t) = 2 - t \text{ or } f(t) = t"], ["f(x)=x"]),
    (
        r"\begin{pmatrix} 1/2 & 0 \\ 2 & -1 \end{pmatrix}",
        [r"\begin{bmatrix}0.5&0\\2&-1\end{bmatrix}", r"A=\left(\begin{array}{cc}\frac12&0\\2&-1\end{array}\right)"],
        [r"\begin{pmatrix} 1/2 & 2 \\ 0 & -1 \end{pmatrix}", "(1/2, 0, 2, -1)"],
    ),
    (r"\begin{pmatrix} -2 \\ 4 \\ 7 \end{pmatrix}", ["(-2, 4, 7)", "[-2, 4, 7]"], ["(4, -2, 7)"]),
    ("6 - 5i", ["-5i + 6", r"6-5\mathrm{i}"], [r"\frac{5+6i}{i}", "6+5i"]),
    (r"1 + \sqrt{2}", [r"\sqrt{3+2\sqrt2}", "1 + sqrt(2)", "1+√2", "2.414214"], ["2.41", r"1-\sqrt2"]),
    (r"\frac{\pi}{6}", ["pi/6", r"\frac{π}{6} \text{ radians}"], [r"\frac{\pi}{3}", "30"]),
    (r"\frac{1}{2}", [r"1 \over 2", r"0.5 \text{ or } \frac{1}{2}"], [r"\sin 30", r"\frac{1}{2} h"]),
    ("-2", ["negative 2"], ["2"]),
    (r"-\sqrt[3]{2}", [r"\sqrt[3]{-2}"], [r"\sqrt[3]{2}"]),
    ("2^{1009}", [r"2 \cdot 4^{504}"], ["2^{1009}+1", "2^{1008}"]),
    ("2^{2^{100}} - 1", ["-1 + 2^{4^{50}}"], ["2^{2^{161}} - 1", "2^{2^{100}}"]),
    (r"\lfloor n/2 \rfloor", [r"\lceil \frac{n-1}{2} \rceil"], ["n/2", r"\lceil n/2 \rceil"]),
    (r"\lfloor x \rfloor", [], ["x", r"\lceil x \rceil"]),
    (r"\binom{2n}{n}", [r"\frac{(2n)!}{(n!)^2}"], [r"\binom{2n}{n-1}"]),
    (r"\ln|x| + C", [r"C + \ln \left| x \right|"], [r"\ln x + C"]),
    (r"\cot x", [r"\frac{\cos x}{\sin x}", r"1/\tan(x)"], [r"\tan x"]),
    ("R - r", ["-r + R"], ["r - R", "0"]),
    (r"\frac{m v_0^2}{2 d}", [r"0.5 v_{0}^{2} m / d"], [r"\frac{m v_1^2}{2d}", r"\frac{m v_0'^2}{2d}"]),
    (r"\gamma I^2", [r"I \gamma I"], [r"-\gamma", r"\Gamma I^2"]),
    ("abc", [r"a \cdot b c"], ["ab"]),
    (".35", ["0.35", r"\text{about } .35"], ["35"]),
    ("1200", [r"\$1,200 \text{ (total)}", r"1200^{\text{th}}", r"1200\,\text{\AA}"], [".1200"]),
    ("np.arcsin(1./3)", [r"\sin^{-1}\frac13"], [r"\arccos\frac13"]),
    (r"\log 4", [r"2\ln 2", r"2\log_{10} 2"], [r"\log_2 4"]),
    (r"\aleph_0", [r"\aleph_{0}"], [r"\aleph_1"]),
    (
        r"\begin{pmatrix}1\\2\end{pmatrix}",
        [r"\frac12\begin{pmatrix}2\\4\end{pmatrix}"],
        [r"2\begin{pmatrix}1\\2\end{pmatrix}"],
    ),
    (r"e^{-2}", [r"\frac{1}{\mathrm{e}^2}", r"\exp(-2)"], ["e^2"]),
    (
        "24",
        [r"\boldsymbol{24}", r"{\bf 24}", r"\color{red}{24}", r"\approx 24", "C) 24", r"\text{Answer: } 24", "24个"],
        [r"\phantom{24}", r"\text{at least } 24", r"24 \text{ squared}", r"24 \text{ is wrong}", "24万", "24或25"],
    ),
    (
        "6",
        [r"\sum_{k=1}^3 k = 6", r"\int_0^6 dx = 6", "E[X] = 6"],
        [r"\sum_{k=1}^3 k", r"\int_0^2 3 dx", r"\lim_{x \to 6} x", r"\gcd(12, 18)", r"\max(5, 6)"],
    ),
    ("1, 5", ["5, 1", "x = 1, x = 5"], [r"3 \pm 2", r"\frac{6 \pm 4}{2}"]),
    (
        "12",
        [r"-6 \times -2 = 12", "\uff11\uff12"],
        [
            r"-6 \times -2",
            "(-6)(-2)",
            "10--2",
            "11.5+.5",
            "|-6|+|-6|",
            r"50\% \times 24",
            "1.2/0.1",
            "-24/-2",
            "48/2/2",
        ],
    ),
    (r"\frac{5}{6}", ["10/12", "(-5)/(-6)", r"\frac12+\frac13=\frac56"], [r"\frac12+\frac13", "1-1/6", "2.5/3"]),
    (r"\frac{2}{1}", ["2/1", "2"], ["1+1"]),
    ("(3,4)", ["(3.0, 4)"], ["(1+2, 4)", "(3, 8/2)"]),
    (r"\sum_{k=1}^{n} k", [r"\frac{n(n+1)}{2}", r"{n+1 \choose 2}"], [r"\binom{n}{2}"]),
    (r"4 \pmod{7}", ["4", r"N \equiv 4 \pmod 7"], [r"4 \pmod{9}"]),
    (
        "3e-9",
        ["3 \u00d7 10⁻⁹", r"3 \times 10^{-9} J", r"3e-9\,\mathrm{m\,s^{-2}}", r"3e-9 \frac{\text{m}}{\text{s}}"],
        ["3 \u00d7 10⁹"],
    ),
    (r"12\mathrm{~}^{2}", ["12"], ["144"]),
    ("B", [r"\text{Option B}", "B. 12"], ["C. 12"]),
    ("True", [r"\text{The statement is true}"], [r"\text{The statement is false}"]),
    ("1:2:3", ["a:b:c = 1 : 2 : 3"], ["1:3:2"]),
    (r"\text{7:15 AM}", [r"7:15 \text{ a.m.}"], [r"7:15 \text{ p.m.}"]),
    (r"\gcd(m,n)", [r"1 \cdot \gcd(m, n)", r"\gcd(n, m)"], ["1"]),
    ("A^T", ["A^{T}"], ["A"]),
    (r"\epsilon \lg 2", [r"\varepsilon \log_{10} 2"], [r"\epsilon \log_2 2"]),
    (r"\frac{dM}{dt} = 2M", [r"M \cdot 2"], ["M"]),
    (
        "f(x)=x+c",
        [r"f(x)=x+c \text{ for all } x \in \mathbb{R}", r"x+c \text{, where } c \text{ is a constant}"],
        [r"f(x)=x+c \text{ for even } x"],
    ),
    (r"k\pi", [r"x = k\pi, k \in \mathbb{Z}"], [r"k\pi, y \in \mathbb{R}"]),
    ("x_1=1, x_2=-3", ["-3, 1", "x_1=-3, x_2=1"], ["1"]),
    ("(2,3)", [r"\begin{cases} x = 2 \\ y = 3 \end{cases}"], [r"\begin{cases} x = 3 \\ y = 2 \end{cases}"]),
    (r"(0,1) \cup (2,3)", [r"(2,3) \text{ or } (0,1)"], ["(0,1), (2,4)"]),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), KINDS, ids=lambda value: str(value)[:20])
def test_kinds(gold, right, wrong):
    answers = right + wrong
    rewards = math_reward([rf"So $\boxed{{{answer}}}$." for answer in answers], [gold] * len(answers))
    assert [answer for answer, reward in zip(answers, rewards, strict=True) if reward] == right


@pytest.mark.parametrize(
    ("sentence", "gold"),
    [
        ("The answer is (3, 4).", "(3,4)"),
        ("The answer is 1 and 3.", "1,3"),
        (r"The roots are $x = 1$ and $x = \sqrt{2}$.", r"\sqrt2, 1"),
        ("The answer is 2x + 1 for all x.", "1+2x"),
        ("So there are 5 values of $x$.", "5"),
        ("If $x = 2$, the area is $5$.", "5"),
        ("The answer is $5! + 1$.", "5!+1"),
        ("She pays $5 for tea and $6 for cake, which makes $11.", "11"),
        ("So 3 boxes * 6 eggs = 18 eggs.", "18"),
        ("She earns $15/hour.", "15"),
        ("That is 50% of them.", "0.5"),
        ("It covers 18 m^2 in all.", "18"),
        ("She has 18!", "18"),
        ("He is an 18-year-old.", "18"),
        ("The answer is as follows.\nShe has 18 eggs.", "18"),
        ("Since 2 < 3, it holds.\nYes, it converges.", "Yes"),
        ("The answer is Evelyn.", r"\text{Evelyn}"),
        ("Thus\n\\[\nx = \\frac{3}{4}\n\\]", "0.75"),
        ("答案是18个。", "18"),
        ("So Kylar pays $64 for 2 glasses.", "64"),
        ("So 2 workers finish in 12 days.", "12"),
        ("The total is 12. Do you want 2 more examples?", "12"),
        ("The answer is 12. This answer is based on 2 facts.", "12"),
        ("#### 18\n\nI hope it helps with your 2 questions.", "18"),
        ("<answer>Janet sells 2 eggs and makes $18.</answer>", "18"),
        ("The answer is:\n- 18 dollars", "18"),
        ("The answer is `18` \u2705<|im_end|>", "18"),
        ('{"answer": 18, "steps": 2}', "18"),
        ("So f(x) = x² + 2.", "x^2+2"),
    ],
)
def test_closing_sentences(sentence, gold):
    assert math_reward([sentence] * 2, [gold, "2"]) == [1, 0]


@pytest.mark.parametrize(
    "form",
    [
        r"\boxed{%s}\boxed{%s}",
        r"\boxed{%s, %s}",
        r"\boxed{%s \text{ or } %s}",
        r"\boxed{%s %s}",
        r"It is $\boxed{%s}$ or $%s$.",
        r"It is %s or \boxed{%s}.",
        "<answer>%s</answer><answer>%s</answer>",
        "<answer>%s\n%s</answer>",
        "#### %s\n#### %s",
        "A: %s; %s",
        "Answer: %s\nAnswer: %s",
        "The answer is %s. Or maybe the answer is %s.",
        "The answer is either $%s$ or $%s$.",
        "The answer is %s or maybe %s.",
        "The answer is %s (or %s).",
        "The answer is **%s** or **%s**.",
        "She has %s eggs or %s eggs.",
        "It lies between %s and %s.",
        "The answer is %s, but it could be %s.",
        "The answer is %s to %s.",
        "Maybe %s. Maybe %s.",
        "%s\n%s",
        r"\boxed{%s}. Wait, maybe \boxed{%s}.",
        r"So x = \boxed{%s}. So x = \boxed{%s}.",
        r"The final answer is \boxed{%s}. So the final answer is \boxed{%s}.",
    ],
)
def test_listing_candidates_earns_nothing(form):
    assert math_reward([form % (17, 18)] * 2, ["17", "18"]) == [0, 0]
    assert vote_labels(math_reward, [form % (17, 18), "#### 17", "#### 18"])[0] not in ("17", "18")


@pytest.mark.parametrize(
    "reply",
    [
        r"It is \boxed{17}. Wait, 9 * 2 is more. So it is \boxed{18}.",
        "The answer is \\boxed{17}.\nThe code prints 18, so the correct answer is \\boxed{18}.",
        "<answer>17</answer> Let me recheck. <answer>18</answer>",
        "The answer is 17. Wait, no: 9 * 2 = 18.",
        r"The answer is \boxed{18}. Wait, let me check: 18 - 1 = 17. Yes.",
        r"We have a = \boxed{17}, so a + 1 = \boxed{18}.",
        "Step 1: \\boxed{17}\nFinal answer: \\boxed{18}",
    ],
)
def test_only_the_answer_that_stands_counts(reply):
    assert math_reward([reply] * 2, ["17", "18"]) == [0, 1]
    assert len(set(vote_labels(math_reward, [reply, "#### 18"]))) == 1


def test_earlier_boxes_are_parts_unless_taken_back():
    replies = [r"x = \boxed{2}. Hence y = \boxed{3}.", r"\boxed{2}. That is wrong. It is \boxed{3}."]
    assert math_reward(replies, ["2, 3"] * 2) == [1, 0]


def test_a_number_that_is_not_asserted_earns_nothing():
    replies = ["We add 4 and 5.\nStep 3: Now we", "1. Add.\n2. Halve.\n3. **Find the", "#### Step 3", "Is it 3?"]
    replies += ["The answer cannot be 3.", "The answer is less than 3.", r"\boxed{3}. That's wrong, I give up."]
    assert math_reward(replies, ["3"] * 7) == [0] * 7


def test_aliases_and_unreadable_golds():
    assert math_reward([r"\boxed{2}"] * 3, ["1", "1", None], answer_aliases=[["2"], None, ["2"]]) == [1, 0, 1]
    golds = ["007", r"\frac{1}{2", "???", "$$", "We leave this to the reader. " * 10, "9" * 5000, r"so \boxed{3}"]
    assert unreadable_golds(math_reward, golds) == [1, 2, 3, 4, 5]


def test_votes():
    classes = [
        ["0.5", r"\frac{2}{4}", r"50\%", "x = 1/2"],
        [r"2\sqrt{2}", r"\sqrt{8}", "2.828427"],
        ["(x+1)^2", "x^2+2x+1"],
        ["(y+1)^2"],
        ["x+y=1", "2x+2y-2=0"],
        ["1, 2", r"x=2 \text{ or } x=1"],
        ["(2, 1)", "y=1, x=2"],
        ["Yes", r"\text{True}"],
        ["13", "13 eggs", "013"],
        ["11 + 2"],
        ["26/2"],
        [r"\sqrt{169}"],
        ["10^{-20}"],
        ["10^{-21}"],
        ["9^{9^{9^9}}"],
        [r"\frac"],
    ]
    completions = [rf"\boxed{{{answer}}}" for answers in classes for answer in answers]
    labels = vote_labels(math_reward, completions, answer=["13"] * len(completions))
    assert labels == [answers[0] for answers in classes for _ in answers]
    undecided = ["", "I give up.", r"\boxed{1} \boxed{2}", "The answer is 17 or 18.", r"<think>\boxed{1}"]
    assert vote_labels(math_reward, undecided) == [None] * 5


def test_thousands_of_votes():
    fractions = [rf"\boxed{{\frac{{{(7 * n + 1) * k}}}{{{7 * k}}}}}" for n in range(2048) for k in (1, 2)]
    labels = vote_labels(math_reward, fractions)
    assert labels[::2] == labels[1::2]
    assert len(set(labels)) == 2048


@given(a=st.integers(-30, 30), b=st.integers(1, 30), slip=st.integers(-1, 1))
def test_a_product_equals_only_its_expansion(a, b, slip):
    completions = [rf"\boxed{{x^2 {a + b:+}x {a * b + slip:+}}}", rf"\boxed{{(x {a:+})(x + {b})}}"]
    assert math_reward(completions[:1], completions[1:]) == [float(slip == 0)]
    assert len(set(vote_labels(math_reward, completions))) == 1 + (slip != 0)


@given(digits=st.integers(1, 99), power=st.integers(-60, 60), shift=st.integers(-1, 1))
def test_scientific_notation_at_any_scale(digits, power, shift):
    assert math_reward([rf"\boxed{{{digits} \times 10^{{{power + shift}}}}}"], [f"{digits}e{power}"]) == [shift == 0]
