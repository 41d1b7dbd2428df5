/** The rows. One whose key has not changed keeps its element, so that a refresh disturbs nobody. */
import { nameOf } from '../kit/api.js'
import { arrange, h, setText } from '../kit/dom.js'
import { ageOf } from '../kit/words.js'
import { type Row, type RowData, rowOf } from './row.js'
import type { Selection } from './selection.js'

interface Drawn extends Row {
  readonly data: RowData
  readonly json: string
}

export class KeyTable {
  private drawn = new Map<string, Drawn>()
  private readonly body = h('tbody')
  private readonly everyBox = h('input', { type: 'checkbox' })
  private readonly every = h('label', {}, this.everyBox, h('span', {}, 'Select all shown'))
  readonly element: HTMLElement

  constructor(private readonly selection: Selection) {
    const heading = (className: string, content: Node | string): HTMLElement =>
      h('th', { scope: 'col', className }, content)
    const head = h(
      'tr',
      {},
      heading('pick', this.every),
      heading('age', 'Age'),
      heading('name', 'Key and tenant'),
      heading('labels', 'Labels'),
      heading('happened', 'What happened'),
    )
    this.element = h('table', { className: 'keys', hidden: true }, h('thead', {}, head), this.body)
    this.everyBox.onchange = () => {
      const keys = this.selectable().map(({ data }) => data.key)
      selection.set(keys, this.everyBox.checked)
    }
  }

  draw(rows: readonly RowData[], now: number): void {
    const focused = this.rows().findIndex(({ element }) => element.contains(document.activeElement))
    const focusedName = [...this.drawn.keys()][focused]
    this.drawn = new Map(rows.map((data) => [nameOf(data.key), this.rowFor(data)]))
    for (const { age, data } of this.rows()) setText(age, ageOf(now - Date.parse(data.key.claimedAt)))
    const elements = this.rows().map(({ element }) => element)
    arrange(this.body, elements)
    this.element.hidden = rows.length === 0
    this.selection.keepAmong(this.selectable().map(({ data }) => data.key))
    if (focusedName && !this.body.contains(document.activeElement)) {
      this.rowNear(focusedName, focused)?.link.focus({ preventScroll: true })
    }
  }

  drawSelection(): void {
    const selectable = this.selectable()
    for (const { box, data } of selectable) box.checked = this.selection.has(data.key)
    const ticked = selectable.filter(({ box }) => box.checked).length
    this.every.hidden = selectable.length === 0
    this.element.classList.toggle('selectable', selectable.length > 0)
    this.everyBox.checked = ticked > 0 && ticked === selectable.length
    this.everyBox.indeterminate = ticked > 0 && ticked < selectable.length
  }

  rows(): Drawn[] {
    return [...this.drawn.values()]
  }

  /** The key's row, or if that has gone, the one that took its place. */
  rowNear(name: string, index: number): Row | undefined {
    return this.drawn.get(name) ?? this.rows()[Math.min(index, this.drawn.size - 1)]
  }

  private selectable(): Drawn[] {
    return this.rows().filter(({ data }) => data.isSelectable)
  }

  private rowFor(data: RowData): Drawn {
    const json = JSON.stringify(data)
    const before = this.drawn.get(nameOf(data.key))
    if (before?.json === json) return before
    const row = rowOf(data)
    row.box.onchange = () => this.selection.set([data.key], row.box.checked)
    return { ...row, data, json }
  }
}
