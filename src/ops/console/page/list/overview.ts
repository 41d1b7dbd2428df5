/** The cards above the list, and their figures. */

import type { Summary } from '../../summary.js'
import { card, figureCard, h, redrawing, setText } from '../kit/dom.js'
import { ageOf } from '../kit/words.js'
import { type Filter, type Found, isNarrowed } from './filter.js'

const TALLEST_BAR_REM = 2.6

export class Overview {
  private readonly unknown = h('a', { href: '#state=unknown' }, '…')
  private readonly unknownNote = h('small')
  private readonly paused = h('a', { href: '#state=paused' }, '…')
  private readonly pausedNote = h('small')
  private readonly waiting = h('a', { href: '#state=waiting' }, '…')
  private readonly contradicted = h('a', { href: '#state=contradicted' }, '…')
  private readonly chart = h('ol', { className: 'chart' })
  private readonly drawChart = redrawing(this.chart, barsOf)

  readonly element = h(
    'div',
    { className: 'figures overview' },
    figureCard('Unknown', this.unknown, this.unknownNote),
    card('Unknown keys by age', this.chart),
    figureCard('Paused', this.paused, this.pausedNote),
    figureCard('Waiting', this.waiting, h('small', {}, 'Not in doubt.')),
    figureCard('Contradicted', this.contradicted, h('small', {}, 'To look into.')),
  )

  draw({ unknown, paused, waiting, ages, contradicted }: Figures): void {
    setFigure(this.unknown, 'unknown', unknown.count.toLocaleString())
    setFigure(this.paused, 'paused', paused.count.toLocaleString())
    setFigure(this.waiting, 'waiting', waiting.toLocaleString())
    setFigure(this.contradicted, 'contradicted', contradicted.toLocaleString())
    this.contradicted.classList.toggle('alarm', contradicted > 0)
    setText(this.unknownNote, unknown.count > 0 ? oldest(unknown.oldestMs) : 'Held until settled.')
    setText(this.pausedNote, paused.count > 0 ? oldest(paused.oldestMs) : 'To be resumed.')
    this.drawChart(ages)
  }

  /** An old "0" would read as an all-clear. */
  doubt(): void {
    setFigure(this.unknown, 'unknown', '?')
    setFigure(this.paused, 'paused', '?')
    setFigure(this.waiting, 'waiting', '?')
    setFigure(this.contradicted, 'contradicted', '?')
    setText(this.unknownNote, 'Not known now.')
    setText(this.pausedNote, 'Not known now.')
    this.drawChart([])
  }
}

function setFigure(link: HTMLElement, state: string, text: string): void {
  setText(link, text)
  link.ariaLabel = `Show the ${state} keys: ${text}`
}

/** An age is never broken across lines. */
function oldest(ms: number): string {
  return `Oldest: ${ageOf(ms).replaceAll(' ', '\u00a0')}`
}

function barsOf(ages: Figures['ages']): HTMLElement[] {
  if (ages.length === 0) return [h('li', {}, h('small', {}, 'Not known now.'))]
  const most = Math.max(1, ...ages.map(({ count }) => count))
  return ages.map(({ label, count }) => {
    const bar = h('i', { className: count > 0 ? '' : 'none' })
    bar.style.height = `${(TALLEST_BAR_REM * count) / most}rem`
    return h('li', {}, h('b', {}, count.toLocaleString()), bar, h('span', { className: 'soft' }, label))
  })
}

interface Figures {
  readonly unknown: Group
  readonly paused: Group
  readonly waiting: number
  readonly ages: Summary['ages']
  readonly contradicted: number
}

interface Group {
  readonly count: number
  readonly oldestMs: number
}

/** Keys come and go between the count and the listing, and where they differ the rows win. */
export function figuresOf(summary: Summary, filter: Filter, rows: Found): Figures {
  const isWholeOf = (state: Filter['state']): boolean =>
    filter.state === state && !isNarrowed(filter) && rows.isWhole && rows.unreadable.length === 0

  /** The ages of the rows in this state, if they show that its count is out of date. */
  function betterAges(state: 'unknown' | 'paused' | 'waiting', count: number): number[] | undefined {
    const ages = rows.keys.filter((key) => key.state === state).map((key) => rows.now - Date.parse(key.claimedAt))
    return isWholeOf(state) || ages.length > count ? ages : undefined
  }

  const { retry, background } = summary.paused
  const paused = { count: retry.count + background.count, oldestMs: Math.max(retry.oldestMs, background.oldestMs) }
  const unknownAges = betterAges('unknown', summary.unknown)
  const pausedAges = betterAges('paused', paused.count)
  const contradictedRows = rows.keys.filter((key) => key.contradicted).length
  return {
    unknown: unknownAges ? groupOf(unknownAges) : { count: summary.unknown, oldestMs: summary.oldestMs },
    paused: pausedAges ? groupOf(pausedAges) : paused,
    waiting: betterAges('waiting', summary.waiting)?.length ?? summary.waiting,
    ages: unknownAges ? recounted(summary.ages, unknownAges) : summary.ages,
    contradicted: isWholeOf('contradicted') ? contradictedRows : Math.max(contradictedRows, summary.contradicted),
  }
}

function groupOf(agesMs: readonly number[]): Group {
  return { count: agesMs.length, oldestMs: Math.max(0, ...agesMs) }
}

function recounted(bands: Summary['ages'], agesMs: readonly number[]): Summary['ages'] {
  const bandOf = (age: number): unknown => bands.findLast(({ fromMs }) => fromMs <= Math.max(0, age))
  return bands.map((band) => ({ ...band, count: agesMs.filter((age) => bandOf(age) === band).length }))
}
