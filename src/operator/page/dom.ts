type Child = Node | string | false | null | undefined

/** Strings become text nodes, so nothing that came from a caller is ever read as markup. */
export function h<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  properties: Partial<HTMLElementTagNameMap[Tag]> = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = Object.assign(document.createElement(tag), properties)
  element.append(...children.filter((child) => typeof child === 'string' || child instanceof Node))
  return element
}

export function field(label: string, input: HTMLElement, hint?: string): HTMLLabelElement {
  return h('label', {}, label, input, hint && h('small', {}, hint))
}

export function card(title: string, ...children: Child[]): HTMLElement {
  return h('section', { className: 'card stack' }, h('h2', {}, title), ...children)
}

export function errorBox(text = ''): HTMLElement {
  return h('p', { className: 'callout bad', role: 'alert' }, text)
}

export function announce(text: string): void {
  const notice = document.getElementById('notice')
  const node = document.createTextNode(text)
  notice?.replaceChildren(node)
  setTimeout(() => node.remove(), 6000)
}
