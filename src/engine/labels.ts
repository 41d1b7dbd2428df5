import type { Labels } from '../model/record.js'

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
