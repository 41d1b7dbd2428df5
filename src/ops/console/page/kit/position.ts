/** Where the operator is in a long view, so that a refresh, a reload or coming back finds the same place. */

export interface Position {
  /** The view's address, with its filter. */
  readonly hash: string
  /** How many rows were asked for, in each of its tables. */
  readonly wanted: readonly number[]
  readonly mark: Mark | undefined
}

/** The row that was opened or has the focus, or else the first in sight. */
interface Mark {
  readonly name: string
  readonly index: number
  /** How far down the window it was. Undefined at the top of the page, where new rows should come into sight. */
  readonly top: number | undefined
  readonly hasFocus: boolean
}

type LongView = 'list' | 'report'

const WAY_BACK = 'unavez-back'

export function savePosition(view: LongView, position: Position): void {
  sessionStorage.setItem(`unavez-${view}`, JSON.stringify(position))
  sessionStorage.setItem(WAY_BACK, position.hash)
}

/** Undefined unless the view was last left at this address. */
export function positionAt(view: LongView, hash: string): Position | undefined {
  const position: Position | null = JSON.parse(sessionStorage.getItem(`unavez-${view}`) ?? 'null')
  return position?.hash === hash ? position : undefined
}

/** The address of the list or the report that was left last. */
export function wayBack(): string {
  return sessionStorage.getItem(WAY_BACK) ?? '#'
}

/** Makes an element one of the rows that can be marked. */
export function named(name: string, row: HTMLElement): HTMLElement {
  row.dataset.name = name
  return row
}

export function markIn(container: HTMLElement): Mark | undefined {
  const rows = rowsIn(container)
  const active =
    rows.find((row) => row.contains(document.activeElement)) ??
    rows.find((row) => row.querySelector('a')?.getAttribute('href') === location.hash)
  const row = active ?? rows.find((each) => each.getBoundingClientRect().top >= 0)
  if (!row) return undefined
  const top = scrollY > 0 ? row.getBoundingClientRect().top : undefined
  return { name: row.dataset.name ?? '', index: rows.indexOf(row), top, hasFocus: row === active }
}

/** If the marked row has gone, the one that took its place stands for it. */
export function returnTo(container: HTMLElement, mark: Mark | undefined): void {
  if (!mark) return
  const rows = rowsIn(container)
  const row = rows.find(({ dataset }) => dataset.name === mark.name) ?? rows[Math.min(mark.index, rows.length - 1)]
  if (!row) return
  if (mark.top !== undefined) scrollBy(0, row.getBoundingClientRect().top - mark.top)
  if (mark.hasFocus) row.querySelector<HTMLElement>('a, button')?.focus({ preventScroll: true })
}

function rowsIn(container: HTMLElement): HTMLElement[] {
  return [...container.querySelectorAll<HTMLElement>('[data-name]')]
}
