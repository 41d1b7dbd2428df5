/** Keeps the view current, and says so when it cannot. */
import { ApiError, accept, get, type Operator, reads, signedIn } from './api.js'
import { button, byId, h, redrawing } from './dom.js'
import { timeOf } from './words.js'

export interface View {
  readonly title: string
  readonly nodes: readonly Node[]
  /** Asks the server, and draws what it says. */
  refresh(signal: AbortSignal): Promise<void>
  /** The server is failing or slow. The view takes back whatever would read as an all-clear. */
  doubt(): void
  leave?(): void
}

interface SessionEvents {
  onOperator(operator: Operator): void
  onBadToken(): void
}

const REFRESH_MS = 5000
const LONGEST_PAUSE_MS = 60_000
/** A refresh that takes long has made the store read much, so the pause after it is so many times as long. */
const PAUSE_PER_REFRESH = 10

let watched: { readonly view: View; readonly events: SessionEvents; drawnAt?: string } | undefined
let underWay: AbortController | undefined
let nextRefresh: ReturnType<typeof setTimeout> | undefined
let isFailing = false

const showTrouble = redrawing<string>(byId('trouble'), (text) =>
  text ? [h('p', {}, text), button('Try now', '', refreshNow)] : [],
)

export function watch(view: View, events: SessionEvents): void {
  stopWatching()
  watched = { view, events }
  refreshNow()
}

export function stopWatching(): void {
  watched?.view.leave?.()
  watched = undefined
  underWay?.abort()
  clearTimeout(nextRefresh)
  setTrouble('')
  byId('view').ariaBusy = 'false'
}

export function refreshNow(): void {
  underWay?.abort()
  clearTimeout(nextRefresh)
  underWay = new AbortController()
  void refresh(underWay.signal)
}

async function refresh(signal: AbortSignal): Promise<void> {
  if (!watched) return
  const { view, events } = watched
  const startedAt = performance.now()
  let pauseMs = REFRESH_MS
  byId('view').ariaBusy = 'true'
  try {
    // A server that has restarted may give this token other rights.
    if (!signedIn() || isFailing) {
      const operator = await get<Operator>('me', {}, signal)
      accept(operator)
      events.onOperator(operator)
    }
    await view.refresh(signal)
    if (signal.aborted) return
    watched.drawnAt = new Date().toISOString()
    isFailing = false
    setTrouble('')
    pauseMs = Math.max(REFRESH_MS, PAUSE_PER_REFRESH * (performance.now() - startedAt))
  } catch (error) {
    if (signal.aborted) return
    if (error instanceof ApiError && error.code === 'token') return events.onBadToken()
    isFailing = true
    const { message } = error as Error
    const isMistyped = error instanceof ApiError && error.code === 'invalid'
    setTrouble(isMistyped ? `Correct this page’s address (${message}).` : `${message} The console keeps trying.`)
  }
  byId('view').ariaBusy = 'false'
  nextRefresh = setTimeout(refreshIfSeen, Math.min(pauseMs, LONGEST_PAUSE_MS))
}

function refreshIfSeen(): void {
  if (!document.hidden) refreshNow()
}

function setTrouble(text: string): void {
  showTrouble(text && watched?.drawnAt ? `${text} What you see is from ${timeOf(watched.drawnAt)}.` : text)
  byId('view').classList.toggle('stale', text !== '')
  if (text) watched?.view.doubt()
}

reads.addEventListener('slow', () => {
  if (watched && !isFailing) setTrouble('The server is slow to answer.')
})
document.addEventListener('visibilitychange', refreshIfSeen)
addEventListener('pagehide', () => watched?.view.leave?.())
