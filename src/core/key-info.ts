import { type Cause, graceEndsAt, type HistoryEntry, type KeyRecord, type Labels, type State } from './model/record.js'
import type { KeyId } from './storage/store.js'
import { secretIdOf } from './storage/vault.js'

/** A key as hooks and operators see it. Times are Unix milliseconds on the store's clock. */
export interface KeyInfo extends KeyId {
  readonly state: State
  readonly operationId: string
  readonly labels: Labels
  readonly claimedAt: number
  readonly expiresAt: number
  readonly history: readonly HistoryEntry[]
  /** Whether a response is stored, and how. On an unknown key it is the saved error. */
  readonly stored: 'nothing' | 'plain' | 'encrypted'
  /** The latest attempt, until the key is completed. */
  readonly attempt:
    | {
        readonly id: string
        readonly kind: 'http' | 'once'
        readonly source: string
        readonly route: string
        /** "Not executed" counts only from then on. */
        readonly graceEndsAt: number
      }
    | undefined
  /** Why and since when an unknown key is held. */
  readonly cause: Cause | undefined
  readonly unknownSince: number | undefined
}

export function infoOf(record: KeyRecord): KeyInfo {
  const { tenant, key, state, operationId, labels, claimedAt, expiresAt, history, attempt, response } = record
  const holds = history.filter((entry) => entry.type === 'unknown').filter((entry) => entry.attemptId === attempt?.id)
  const unknown = state === 'unknown'
  return {
    tenant,
    key,
    state,
    operationId,
    labels,
    claimedAt,
    expiresAt,
    history,
    stored: response ? (secretIdOf(response) ? 'encrypted' : 'plain') : 'nothing',
    attempt: attempt && {
      id: attempt.id,
      kind: attempt.kind,
      source: attempt.source,
      route: attempt.route,
      graceEndsAt: graceEndsAt(record, attempt),
    },
    cause: unknown ? holds.at(-1)?.cause : undefined,
    unknownSince: unknown ? holds[0]?.at : undefined,
  }
}

/** Values that are missing, or are not text, numbers or booleans, are left out. */
export type LabelsInput = Readonly<Record<string, unknown>>

const MOST_LABELS = 32
const LONGEST_LABEL = 256

/** Labels often come from the request, so a strange one is cut or dropped rather than failing the payment. */
export function toLabels(input: LabelsInput | undefined): Labels {
  if (!input) return {}
  const entries = Object.entries(input)
    .filter(([, value]) => ['string', 'number', 'bigint', 'boolean'].includes(typeof value))
    .slice(0, MOST_LABELS)
  return Object.fromEntries(entries.map(([name, value]) => [shorten(name), shorten(String(value))]))
}

function shorten(text: string): string {
  return text.length > LONGEST_LABEL ? `${text.slice(0, LONGEST_LABEL - 1).toWellFormed()}…` : text
}
