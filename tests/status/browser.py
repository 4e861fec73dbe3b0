"""Whether all of the page can be read, as a browser lays it out and paints it."""

from tests.harness.processes import wait_until

# WCAG's ratio, with each colour painted over those behind it.
_LEAST_CONTRAST = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const paint = (colour, opacity = 1) => {
    Object.assign(canvas, { fillStyle: colour, globalAlpha: opacity }).fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ratios = [];
  for (const node of document.body.querySelectorAll("*")) {
    const hasText = [...node.childNodes].some((child) => child.nodeValue?.trim());
    if (!hasText || !node.checkVisibility()) continue;
    const styles = [];
    for (let each = node; each; each = each.parentElement) styles.unshift(getComputedStyle(each));
    const behind = styles.map((style) => paint(style.backgroundColor)).at(-1);
    const opacity = styles.reduce((all, style) => all * style.opacity, 1);
    const ink = paint(styles.at(-1)[node instanceof SVGElement ? "fill" : "color"], opacity);
    ratios.push([Math.max(ink / behind, behind / ink), node.textContent]);
  }
  return ratios.sort((a, b) => a[0] - b[0])[0];
}"""
_CUT_OFF = """() => {
  const boxes = document.querySelectorAll("html, section, figure, .notice");
  const wide = [...boxes].filter((node) => node.scrollWidth > node.clientWidth);
  const outside = [...document.querySelectorAll("svg text")].filter((text) => {
    const [own, plot] = [text, text.parentNode].map((node) => node.getBoundingClientRect());
    return own.left < plot.left || own.right > plot.right;
  });
  return [...wide, ...outside].map((node) => node.textContent.slice(0, 60));
}"""
_PLOTS_FIT = """() => [...document.querySelectorAll("svg")]
  .every((plot) => plot.width.baseVal.value === plot.parentNode.clientWidth)"""


def assert_readable(page):
    for width, scheme in ((390, "dark"), (390, "light"), (1110, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        wait_until(lambda: page.evaluate(_PLOTS_FIT), "the plots are drawn anew")
        assert page.evaluate(_CUT_OFF) == [], width
        ratio, text = page.evaluate(_LEAST_CONTRAST)
        assert ratio >= 4.5, (scheme, text)
