/** Where the operator left the list, so that coming back, or a reload, finds the same place. */
import { nameOf } from '../kit/api.js'
import type { KeyTable } from './table.js'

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
