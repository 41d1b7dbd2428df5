export type Child = Node | string | false | null | undefined

/** Strings become text nodes, so nothing that came from a caller is ever read as markup. */
export function h<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  properties: Partial<HTMLElementTagNameMap[Tag]> = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = Object.assign(document.createElement(tag), properties)
  fill(element, ...children)
  return element
}

export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren(...children.filter((child) => typeof child === 'string' || child instanceof Node))
}

/** Leaves in place the children that stay, so that they keep the focus and any selected text. */
export function arrange(parent: Element, children: readonly Element[]): void {
  const staying = new Set(children)
  for (const child of [...parent.children]) if (!staying.has(child)) child.remove()
  let next = parent.firstElementChild
  for (const child of children) {
    if (child === next) next = child.nextElementSibling
    else parent.insertBefore(child, next)
  }
}

/** Gives a function that fills `element` anew only when the data differ from the last time. */
export function redrawing<Data>(element: Element, draw: (data: Data) => Child[]): (data: Data) => void {
  let drawn: string | undefined
  return (data) => {
    const next = JSON.stringify([data])
    if (next !== drawn) fill(element, ...draw(data))
    drawn = next
  }
}

/** A screen reader says an alert again each time that its text is set. */
export function setText(element: Element, text: string): void {
  if (element.textContent !== text) element.textContent = text
}

export function byId(id: string): HTMLElement {
  return document.getElementById(id) as HTMLElement
}

export function button(text: string, className: string, onclick: () => void): HTMLButtonElement {
  return h('button', { type: 'button', className, onclick }, text)
}

export function select(options: Readonly<Record<string, string>>, value?: string): HTMLSelectElement {
  const entries = Object.entries(options)
  return h('select', {}, ...entries.map(([name, text]) => h('option', { value: name, selected: name === value }, text)))
}

export function field(label: string, input: HTMLElement, hint?: string): HTMLLabelElement {
  return h('label', {}, label, input, hint && h('small', {}, hint))
}

export function checkField(box: HTMLInputElement, label: string): HTMLLabelElement {
  return h('label', { className: 'check' }, box, label)
}

export function card(title: string, ...children: Child[]): HTMLElement {
  return h('section', { className: 'card stack' }, h('h2', {}, title), ...children)
}

export function errorBox(text = ''): HTMLElement {
  return h('p', { className: 'callout bad', role: 'alert' }, text)
}

/** What stands in place of rows. */
export function emptyBox(title: string, text: string, ...more: Child[]): HTMLElement {
  return h('div', { className: 'empty' }, h('h2', {}, title), h('p', { className: 'soft' }, text), ...more)
}

/** A card with one large number. `value` is a link where the keys behind it can be listed. */
export function figureCard(title: string, value: HTMLElement, note: HTMLElement): HTMLElement {
  value.classList.add('figure')
  return h('section', { className: 'card stack' }, h('h2', {}, title), value, note)
}
