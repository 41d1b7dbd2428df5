/** The list's rows, which of them are ticked, and where the operator left them. */

import type { KeyJson } from '../../present.js'
import { nameOf } from '../kit/api.js'
import { arrange, h, setText } from '../kit/dom.js'
import { ageOf, badgesOf, causeOf, chipsOf, errorOf, linkTo, timeOf } from '../kit/words.js'

interface Drawn extends Row {
  readonly data: RowData
  readonly json: string
}

/** A row whose key has not changed keeps its element, so that a refresh disturbs nobody. */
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

interface RowData {
  readonly key: KeyJson
  readonly isExact: boolean
  /** The list's title does not give this key's state. */
  readonly showsState: boolean
  readonly isSelectable: boolean
}

export interface Row {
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
  return { element, age, link, box }
}

function whatHappened(key: KeyJson, showsState: boolean): HTMLElement {
  const { cause, error, stepInDoubt } = key
  const finished = key.steps.findLast((step) => step.state === 'done')?.name
  const badge = (className: string, text: string, step: string): HTMLElement =>
    h('span', { className: `badge step ${className}` }, text, h('bdi', {}, step))
  return h(
    'td',
    { className: 'happened' },
    h(
      'div',
      { className: 'chips' },
      ...(showsState || !cause || key.contradicted ? badgesOf(key) : []),
      cause && h('span', {}, causeOf(cause)),
      stepInDoubt !== null && badge('in-doubt', 'in doubt: ', stepInDoubt),
      stepInDoubt === null && finished !== undefined && badge('', 'after ', finished),
    ),
    h('small', {}, [key.request ?? key.route, error && errorOf(error)].filter(Boolean).join(' · ')),
  )
}

/** The keys that are ticked. It outlasts a look at one of them. */
export class Selection {
  /** All that match the filter are meant, shown or not. */
  isAllMatching = false
  onChange: () => void = () => {}
  /** Each key as it was when it was ticked, so that a verdict is refused if it has had another attempt since. */
  private ticked = new Map<string, KeyJson>()

  get keys(): KeyJson[] {
    return [...this.ticked.values()]
  }

  has(key: KeyJson): boolean {
    return this.ticked.has(nameOf(key))
  }

  set(keys: readonly KeyJson[], isTicked: boolean): void {
    for (const key of keys) {
      if (isTicked) this.ticked.set(nameOf(key), key)
      else this.ticked.delete(nameOf(key))
    }
    this.isAllMatching = false
    this.onChange()
  }

  takeAllMatching(): void {
    this.isAllMatching = true
    this.onChange()
  }

  clear(): void {
    this.set(this.keys, false)
  }

  /** A key that has left the list is no longer selected. */
  keepAmong(shown: readonly KeyJson[]): void {
    const kept = shown.filter((key) => this.isAllMatching || this.has(key))
    this.ticked = new Map(kept.map((key) => [nameOf(key), this.ticked.get(nameOf(key)) ?? key]))
    if (kept.length === 0) this.isAllMatching = false
    this.onChange()
  }
}

/** Kept so that coming back, or a reload, finds the same place. */
export interface Position {
  /** The list's address, with its filter. */
  readonly hash: string
  /** How many rows were asked for. */
  readonly wanted: number
  /** The row that was opened, or else the first in sight, and how far down the window it was. */
  readonly row?: { readonly name: string; readonly index: number; readonly top: number; readonly wasOpened: boolean }
}

const POSITION = 'unavez-position'

export function lastPosition(): Position | undefined {
  return JSON.parse(sessionStorage.getItem(POSITION) ?? 'null') ?? undefined
}

export function savePosition(hash: string, wanted: number, table: KeyTable): void {
  const rows = table.rows()
  const opened = rows.find(({ link }) => link.getAttribute('href') === location.hash)
  const mark = opened ?? rows.find(({ element }) => element.getBoundingClientRect().top >= 0)
  const row = mark && {
    name: nameOf(mark.data.key),
    index: rows.indexOf(mark),
    top: mark.element.getBoundingClientRect().top,
    wasOpened: mark === opened,
  }
  sessionStorage.setItem(POSITION, JSON.stringify({ hash, wanted, row }))
}

export function returnTo({ row: mark }: Position, table: KeyTable): void {
  const row = mark && table.rowNear(mark.name, mark.index)
  if (!mark || !row) return
  scrollBy(0, row.element.getBoundingClientRect().top - mark.top)
  if (mark.wasOpened) row.link.focus({ preventScroll: true })
}
