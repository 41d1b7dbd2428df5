/** Which of the store's listings hold the keys that a filter asks for. No key comes from two of them. */

import { CONTRADICTED, lookupOf, lookupOfId, lookupsOf } from '../../engine/storage/filing.js'
import type { Row, RowPage, RowQuery } from '../../engine/storage/store.js'
import { isOpen, type KeyRecord, type State } from '../../model/record.js'

/** The part of a filter that an index can answer. */
interface IndexedFilter {
  readonly state?: State | 'open' | undefined
  readonly tenant?: string | undefined
  readonly key?: string | undefined
  readonly operationId?: string | undefined
  readonly exact?: string | undefined
  readonly labels?: Readonly<Record<string, string>> | undefined
  readonly contradicted?: boolean | undefined
}

export interface Source {
  /** Stands in a cursor. */
  readonly name: string
  readonly query: Omit<RowQuery, 'limit' | 'after'>
  /** In place of the store, for rows that have been read already. */
  list?(after: string | undefined): Promise<RowPage>
  /** Whether a key is this source's to give. The record is as it is stored. */
  gives(row: Row, record: KeyRecord): boolean
}

export function sourcesFor(filter: IndexedFilter): Source[] {
  const { state, tenant, key, exact } = filter
  const open = state === 'open' || (state !== undefined && isOpen({ state }))
  const lookups = lookupsFor(filter)
  const isByLabel =
    filter.operationId === undefined && exact === undefined && Object.keys(filter.labels ?? {}).length > 0
  // Open keys are listed oldest first, which only their own index can do.
  if (lookups.length === 0 || key !== undefined || (open && isByLabel)) {
    const untallied = state === 'running' && key === undefined
    return [{ name: 'all', query: { open, untallied, tenant, key, keysOnly: true }, gives: () => true }]
  }
  const isNamed = (row: Row): boolean => row.key === exact?.trim()
  const sources: Source[] = [
    {
      name: 'running',
      query: { open: true, untallied: true, tenant },
      gives: (row, record) => !isFiled(record) && !isNamed(row),
    },
    ...lookups.map((lookup) => ({
      name: `filed-${lookup}`,
      query: { lookup },
      gives: (row: Row, record: KeyRecord) =>
        isFiled(record) && !isNamed(row) && lookups.find((each) => lookupsOf(record)?.includes(each)) === lookup,
    })),
  ]
  const named = exact?.trim()
  return named
    ? [...sources, { name: 'named', query: { tenant, key: named, keysOnly: true }, gives: isNamed }]
    : sources
}

/** Each key that the filter matches is filed under one of these. */
function lookupsFor({ operationId, exact, labels = {}, contradicted }: IndexedFilter): number[] {
  if (operationId !== undefined) return [lookupOfId(operationId)]
  if (exact !== undefined) {
    // The text may be an id, a value by itself, or a label written as name=value.
    const values = [exact.trim(), exact.slice(exact.indexOf('=') + 1).trim()]
    return [...new Set([...values.map(lookupOf), lookupOfId(exact)])]
  }
  // The longest label is the likeliest to be a rare one.
  const [label] = Object.values(labels).sort((a, b) => b.length - a.length)
  if (label !== undefined) return [lookupOf(label)]
  return contradicted ? [CONTRADICTED] : []
}

function isFiled(record: KeyRecord): boolean {
  return record.state !== 'running'
}
