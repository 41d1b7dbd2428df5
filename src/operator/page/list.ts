import type { KeyJson } from '../present.js'
import { get, type Page } from './api.js'
import { errorBox, h } from './dom.js'
import { overview } from './overview.js'
import { ageOf, badgeOf, causeOf, chipsOf, errorOf, timeOf } from './words.js'

const STATES = {
  unknown: 'Unknown',
  paused: 'Paused',
  running: 'Running',
  completed: 'Completed',
  released: 'Released',
  all: 'All',
}

export async function listView(place: URLSearchParams): Promise<Node[]> {
  const search = h('input', {
    type: 'search',
    id: 'search',
    value: place.get('search') ?? '',
    placeholder: 'Label, key, tenant or id',
    ariaLabel: 'Search',
  })
  const state = h(
    'select',
    { ariaLabel: 'State' },
    ...Object.entries(STATES).map(([value, text]) => h('option', { value }, text)),
  )
  state.value = place.get('state') ?? 'unknown'
  const title = h('h1', { tabIndex: -1 })
  const results = h('div')
  let latest = 0

  async function show(): Promise<void> {
    const turn = ++latest
    const text = search.value.trim()
    const content = await resultsFor(state.value, text)
    if (turn !== latest) return
    title.textContent = state.value === 'unknown' ? 'To settle, oldest first' : `${state.selectedOptions[0]?.text} keys`
    results.replaceChildren(...content)
  }
  const refresh = (): void => {
    if (!results.isConnected) return
    history.replaceState(null, '', `#${new URLSearchParams({ state: state.value, search: search.value.trim() })}`)
    sessionStorage.setItem('unavez-list', location.hash)
    show().catch((error: Error) => results.replaceChildren(errorBox(error.message)))
  }
  let typing: ReturnType<typeof setTimeout> | undefined
  search.oninput = () => {
    clearTimeout(typing)
    typing = setTimeout(refresh, 250)
  }
  state.onchange = refresh
  const tools = h('form', { className: 'row tools', role: 'search' }, title, search, state)
  tools.onsubmit = (event) => {
    event.preventDefault()
    clearTimeout(typing)
    refresh()
  }
  await show()
  return [overview(), h('section', { className: 'card' }, tools, results)]
}

async function resultsFor(state: string, search: string): Promise<Node[]> {
  const query = { state: state === 'all' ? undefined : state, search, limit: '50' }
  // A whole key is found in any state: a caller who asks about one does not know its state.
  const [first, exact] = await Promise.all([
    get<Page>('keys', query),
    search && search.length <= 255 ? get<Page>('keys', { key: search }) : undefined,
  ])
  const rows = h('tbody')
  const shown = new Set<string>()
  const status = h('span', { className: 'soft', role: 'status' })
  const more = h('button', { type: 'button' }, 'Show more')
  const problem = errorBox()
  let next: string | null = null

  function add(page: Page): void {
    for (const key of page.keys) {
      const name = JSON.stringify([key.tenant, key.key])
      if (!shown.has(name)) rows.append(rowOf(key, Date.parse(page.now), key.state !== state))
      shown.add(name)
    }
    next = page.next
    more.hidden = next === null
    status.textContent = `${shown.size.toLocaleString()} shown${next === null ? '' : ', with more to look through'}`
    if (page.unreadable.length > 0)
      problem.textContent = `${page.unreadable.length} damaged records were left out. The log names them.`
  }
  if (exact) add(exact)
  add(first)
  more.onclick = async () => {
    const before = shown.size
    await get<Page>('keys', { ...query, after: next }).then(
      add,
      (error: Error) => (problem.textContent = error.message),
    )
    rows.children[before]?.querySelector('a')?.focus()
  }

  if (shown.size === 0 && next === null) return [problem, emptyFor(state, search)]
  const head = h(
    'tr',
    {},
    ...['Age', 'Key and tenant', 'Labels', 'What happened'].map((name) => h('th', { scope: 'col' }, name)),
  )
  const help = h(
    'span',
    { className: 'soft keys-help' },
    h('kbd', {}, '/'),
    ' search · ',
    h('kbd', {}, 'j'),
    ' ',
    h('kbd', {}, 'k'),
    ' move · ',
    h('kbd', {}, 'Enter'),
    ' open',
  )
  return [problem, h('table', {}, h('thead', {}, head), rows), h('div', { className: 'row foot' }, status, help, more)]
}

function emptyFor(state: string, search: string): HTMLElement {
  const [title, text] = search
    ? [
        'No key matches',
        state === 'all'
          ? 'Check the spelling. The key may also have expired.'
          : 'Choose “All” to look in the other states too.',
      ]
    : state === 'unknown'
      ? ['Nothing to settle', 'Every payment has a known outcome.']
      : ['No keys', 'There are none in this state.']
  return h('div', { className: 'empty' }, h('h2', {}, title), h('p', { className: 'soft' }, text))
}

function whatHappened(key: KeyJson, showsState: boolean): HTMLElement {
  const { cause, error, route, state, stepInDoubt } = key
  const finished = key.steps.findLast((step) => step.state === 'done')?.name
  const badge = (className: string, text: string, step: string): HTMLElement =>
    h('span', { className: `badge step ${className}` }, text, h('bdi', {}, step))
  return h(
    'td',
    {},
    h(
      'div',
      { className: 'chips' },
      (showsState || !cause) && badgeOf(state),
      cause && h('span', {}, causeOf(cause)),
      stepInDoubt !== null && badge('in-doubt', 'in doubt: ', stepInDoubt),
      stepInDoubt === null && finished !== undefined && badge('', 'after ', finished),
    ),
    h('small', {}, [route, error && errorOf(error)].filter(Boolean).join(' · ')),
  )
}

function rowOf(key: KeyJson, now: number, showsState: boolean): HTMLElement {
  const link = h('a', { href: `#${new URLSearchParams({ tenant: key.tenant, key: key.key })}` }, h('code', {}, key.key))
  const row = h(
    'tr',
    {},
    h('td', { title: timeOf(key.claimedAt) }, ageOf(now - Date.parse(key.claimedAt))),
    h('td', {}, link, h('small', {}, key.tenant)),
    h('td', {}, chipsOf(key.labels)),
    whatHappened(key, showsState),
  )
  // Selecting a label to copy it must not open the key.
  row.onclick = (event) => void (link.contains(event.target as Node) || getSelection()?.toString() || link.click())
  return row
}
