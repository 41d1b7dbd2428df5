import { h } from './dom.js'

/** A card with one large number. `value` is a link where the keys behind it can be listed. */
export function figureCard(title: string, value: HTMLElement, note: HTMLElement): HTMLElement {
  value.classList.add('figure')
  return h('section', { className: 'card stack' }, h('h2', {}, title), value, note)
}
