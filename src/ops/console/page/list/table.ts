/** The list's rows. */

import type { KeyJson } from '../../present.js'
import { nameOf } from '../kit/api.js'
import { arrange, type Child, h, setText } from '../kit/dom.js'
import { named } from '../kit/position.js'
import { ageOf, badgesOf, causeOf, chipsOf, countsOf, errorOf, linkTo, timeOf, versionOf } from '../kit/words.js'
import type { Selection } from './selection.js'

interface Drawn extends Row {
  readonly data: RowData
  readonly json: string
}

/** A row whose key has not changed keeps its element, so that a refresh disturbs nobody. */
export class KeyTable {
  private drawn = new Map<string, Drawn>()
  /** The row from which the keyboard goes on: the last that had the focus, or once that is settled, the next. */
  private bookmark: Drawn | undefined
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
      if (this.everyBox.checked) selection.set(keys, true)
      else selection.clear()
    }
    this.body.addEventListener('focusin', () => {
      this.setBookmark(this.rows().find(({ element }) => element.contains(document.activeElement)))
    })
  }

  draw(rows: readonly RowData[], now: number): void {
    const hadFocus = this.body.contains(document.activeElement)
    const before = this.rows()
    this.drawn = new Map(rows.map((data) => [nameOf(data.key), this.rowFor(data)]))
    for (const { age, data } of this.rows()) setText(age, ageOf(now - Date.parse(data.key.claimedAt)))
    const elements = this.rows().map(({ element }) => element)
    arrange(this.body, elements)
    this.element.hidden = rows.length === 0
    this.selection.keepAmong(this.selectable().map(({ data }) => data.key))
    if (this.bookmark) this.setBookmark(this.successorOf(this.bookmark, before))
    if (hadFocus && !this.body.contains(document.activeElement)) this.bookmark?.link.focus({ preventScroll: true })
  }

  setBookmark(row: Drawn | undefined): void {
    this.bookmark?.element.classList.remove('bookmark')
    row?.element.classList.add('bookmark')
    this.bookmark = row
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

  /** The first row from this one on whose key has kept its state. After the last of them come those that are new. */
  private successorOf(row: Drawn, before: readonly Drawn[]): Drawn | undefined {
    const kept = before.map(({ data: { key } }) => {
      const now = this.drawn.get(nameOf(key))
      return now?.data.key.state === key.state ? now : undefined
    })
    const last = kept.findLast(Boolean)
    const firstNew = this.rows()[last ? this.rows().indexOf(last) + 1 : 0]
    return kept.slice(before.indexOf(row)).find(Boolean) ?? firstNew ?? last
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

interface RowData {
  readonly key: KeyJson
  readonly isExact: boolean
  /** The list's title does not give this key's state. */
  readonly showsState: boolean
  readonly isSelectable: boolean
}

interface Row {
  readonly element: HTMLElement
  readonly age: HTMLElement
  readonly link: HTMLElement
  readonly box: HTMLInputElement
}

function rowOf({ key, isExact, showsState, isSelectable }: RowData): Row {
  const box = h('input', { type: 'checkbox', ariaLabel: `Select ${key.key}` })
  const age = h('td', { className: 'age', title: `First request: ${timeOf(key.claimedAt)}` })
  const link = linkTo(key)
  const exact = isExact && h('span', { className: 'badge exact' }, 'exact match')
  const element = h(
    'tr',
    { className: key.contradicted ? 'contradicted' : '' },
    h('td', { className: 'pick' }, isSelectable && h('label', {}, box)),
    age,
    h('td', { className: 'name' }, link, h('small', {}, h('bdi', {}, key.tenant), ' ', exact)),
    h('td', { className: 'labels' }, chipsOf(key.labels)),
    whatHappened(key, showsState),
  )
  element.onclick = ({ target }) => {
    // Selecting a label to copy it must not open the key.
    if (!(target as Element).closest('a, .pick') && !getSelection()?.toString()) link.click()
  }
  return { element: named(nameOf(key), element), age, link, box }
}

function whatHappened(key: KeyJson, showsState: boolean): HTMLElement {
  const { cause, error, cancel, definition } = key
  const isCancelled = key.state === 'cancelled'
  const where = [key.request ?? (definition ? null : key.route), definition && versionOf(definition)]
  return h(
    'td',
    { className: 'happened' },
    h(
      'div',
      { className: 'chips' },
      ...(showsState || !cause || key.contradicted ? badgesOf(key) : []),
      cancel && h('bdi', {}, isCancelled ? cancel.reason : 'Being cancelled'),
      cause && !(cancel && cause === 'queued') && h('span', {}, causeOf(cause, error)),
      key.resumedBy !== null && stepBadge(key),
    ),
    h('small', {}, [...where, error && errorOf(error)].filter(Boolean).join(' · ')),
  )
}

/** Where an open key stands. */
function stepBadge({ steps, stepInDoubt }: KeyJson): Child {
  const badge = (className: string, text: string, step: string): HTMLElement =>
    h('span', { className: `badge step ${className}` }, text, h('bdi', {}, step))
  if (stepInDoubt !== null) return badge('in-doubt', 'in doubt: ', stepInDoubt)
  const wait = steps.find(({ state }) => state === 'waiting')
  if (wait) return wait.counts ? h('span', {}, countsOf(wait.counts)) : badge('', 'at ', wait.name)
  const finished = steps.findLast(({ state }) => state === 'done')
  return finished && badge('', 'after ', finished.name)
}
