/** Each key's result, grouped by what became of it, or in a preview by what would. */
import { fill, h } from '../kit/dom.js'
import { causeOf, countOf, linkTo } from '../kit/words.js'
import type { KeyResult } from './batches.js'

const REFUSALS: Readonly<Record<string, string>> = {
  'too-early': 'the grace period has not ended, so the request may still be under way.',
  contradicted: 'a late result reported an effect. Settle each on its own page.',
  'another-step': 'a step is in doubt, which has an id of its own. Settle each on its own page.',
  'another-attempt': 'there has been another attempt since you looked.',
  'another-kind': 'keys of routes take a response, and keys of “once” a value. Settle the two kinds apart.',
  'unknown-again':
    'it was freed before, or ran again after the period. Ask the provider anew, and settle each on its own page.',
  'not-unknown': 'no longer unknown.',
  'not-found': 'no longer in the store.',
}

const ORDER: readonly KeyResult['result'][] = ['settled', 'already', 'failed', 'not-sent', 'refused']

/** A group this small is shown open. */
const FEW = 5

export function isDone({ result }: KeyResult): boolean {
  return result === 'settled' || result === 'already'
}

export function resultsOf(results: readonly KeyResult[], isPreview: boolean): HTMLElement {
  const groups = new Map<string, KeyResult[]>()
  for (const result of results.toSorted((a, b) => ORDER.indexOf(a.result) - ORDER.indexOf(b.result))) {
    const words = wordsFor(result, isPreview)
    if (!groups.has(words)) groups.set(words, [])
    groups.get(words)?.push(result)
  }
  return h('div', { className: 'stack results' }, ...[...groups].map(([words, group]) => groupOf(words, group)))
}

function wordsFor({ result, code, message }: KeyResult, isPreview: boolean): string {
  switch (result) {
    case 'settled':
      return isPreview ? 'will be settled.' : 'settled.'
    case 'already':
      return 'had this verdict already.'
    case 'refused':
      return `${isPreview ? 'will be left' : 'left'}: ${REFUSALS[code ?? ''] ?? message}`
    case 'failed':
      return isPreview
        ? 'will be left: the store failed.'
        : 'may or may not have been settled. It is safe to send again.'
    case 'not-sent':
      return 'not sent.'
  }
}

function groupOf(words: string, group: readonly KeyResult[]): HTMLElement {
  const list = h('ul')
  const summary = h('summary', {}, h('b', {}, countOf(group.length, 'key')), ` ${words}`)
  const details = h('details', { className: group.every(isDone) ? '' : 'left' }, summary, list)
  // Thousands of lines are made only for somebody who asks to see them.
  details.ontoggle = () => {
    fill(list)
    if (details.open) for (const result of group) list.append(lineOf(result))
  }
  details.open = group.length <= FEW
  return details
}

function lineOf({ key }: KeyResult): HTMLElement {
  // The key opens in another tab, which gets this one's token, so that the results stay.
  const link = Object.assign(linkTo(key), { target: '_blank', rel: 'opener' })
  const facts = [key.tenant, key.request ?? key.route, key.cause && causeOf(key.cause)].filter(Boolean).join(' · ')
  return h('li', {}, link, h('small', {}, facts))
}
