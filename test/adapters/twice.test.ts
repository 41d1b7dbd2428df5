/** Two wrappers on one request's way. A whole app with a route's own wrapper is in the tests of whole apps. */

import { getRequestListener } from '@hono/node-server'
import express from 'express'
import Fastify from 'fastify'
import { Hono } from 'hono'
import Koa from 'koa'
import { expect, test, vi } from 'vitest'
import { idempotent as forExpress } from '../../src/adapters/express.js'
import { idempotent as forFastify } from '../../src/adapters/fastify.js'
import { idempotent as forFetch } from '../../src/adapters/fetch.js'
import { idempotent as forHono } from '../../src/adapters/hono.js'
import { idempotent as forKoa } from '../../src/adapters/koa.js'
import { idempotent as forNode } from '../../src/adapters/node.js'
import { post, serve } from '../support/http.js'
import { twice, watchedGuard } from '../support/whole-apps.js'

const listenerOf = (fetch) => getRequestListener(fetch, { overrideGlobalObjects: false })
const hidden = (handler) =>
  function (this: unknown, ...args) {
    return handler.apply(this, args)
  }
const onward = (_c, next) => next()

/** Each gives a listener. `between` stands between the two wrappers, and `work` gives the answer's text. */
const APPS = {
  Express: (guard, outer, inner, between, work) =>
    express()
      .set('env', 'test')
      .post(
        '/pay',
        forExpress(guard, outer, between(forExpress(guard, inner, async (req, res) => res.send(await work(req))))),
      ),
  'node:http': (guard, outer, inner, between, work) =>
    forNode(guard, outer, between(forNode(guard, inner, async (req, res) => res.end(await work(req))))),
  Koa(guard, outer, inner, between, work) {
    const pay = async (ctx) => Object.assign(ctx, { body: await work(ctx) })
    return Object.assign(new Koa(), { silent: true })
      .use(forKoa(guard, outer, between(forKoa(guard, inner, pay))))
      .callback()
  },
  fetch: (guard, outer, inner, between, work) =>
    listenerOf(
      forFetch(guard, outer, between(forFetch(guard, inner, async (request) => new Response(await work(request))))),
    ),
  async Fastify(guard, outer, inner, between, work) {
    const route = forFastify(guard, inner, work)
    const app = Fastify().post('/pay', forFastify(guard, outer, { ...route, handler: between(route.handler) }))
    return (await app.ready()).routing
  },
  Hono(guard, outer, inner, between, work) {
    const routes = new Hono().onError((_error, c) => c.body(null, 500))
    routes.use('/pay', onward, between(forHono(guard, inner))).post('/pay', async (c) => c.text(await work(c)))
    return listenerOf(new Hono().use(forHono(guard, outer), onward).route('/', routes).fetch)
  },
}

test.each(Object.entries(APPS))("%s: the inner wrapper's options win", async (_name, create) => {
  const { guard, claims } = watchedGuard()
  const work = (request) => guard.operationOf(request).step('charge', () => guard.operationOf(request).tenant)
  const { url } = await serve(
    await create(guard, { tenant: 'outer' }, { tenant: 'inner', resumable: true }, (same) => same, work),
  )
  const [first, retry] = [await post(`${url}/pay`, 'k'), await post(`${url}/pay`, 'k')]
  expect({ tenant: first.text, replayed: retry.replayed, claims: claims.length }).toEqual({
    tenant: 'inner',
    replayed: true,
    claims: 1,
  })
})

test.each(Object.entries(APPS))('%s: a hidden wrapper with the same options claims nothing', async (name, create) => {
  const { guard, claims } = watchedGuard()
  const work = vi.fn(async (request) => guard.operationOf(request).id)
  const { url } = await serve(
    await create(guard, { tenant: 'shop', ignore: ['at'] }, { tenant: () => 'shop', ignore: ['at'] }, hidden, work),
  )
  // On Hono it is undeclared middleware on the way to the handler.
  const expected =
    name === 'Hono' ? { answer: '500, then 500', runs: 0, claims: 0 } : { answer: 'replayed', runs: 1, claims: 1 }
  expect({ answer: await twice(`${url}/pay`), runs: work.mock.calls.length, claims: claims.length }).toEqual(expected)
})

test.each([
  ['resumable', { tenant: 'shop' }, { tenant: 'shop', resumable: true }],
  ['resumable', { tenant: 'shop', resumable: true }, { tenant: 'shop' }],
  ['tenant', { tenant: 'shop' }, { tenant: () => undefined }],
])('a hidden wrapper with another %s is a set-up error', async (name, outer, inner) => {
  const work = vi.fn()
  const { url } = await serve(APPS.Express(watchedGuard().guard, outer, inner, hidden, work))
  const { status, text } = await post(`${url}/pay`, 'k')
  expect({ status, text, runs: work.mock.calls.length }).toEqual({
    status: 500,
    text: expect.stringContaining(`another ${name}`),
    runs: 0,
  })
})

test('a request object that has run is not let through to a handler again', async () => {
  const { guard } = watchedGuard()
  const pay = vi.fn(() => new Response(null, { status: 504 }))
  const [one, another] = [forFetch(guard, { tenant: 'shop' }, pay), forFetch(guard, { tenant: 'shop' }, pay)]
  const request = new Request('http://api.test', { method: 'POST', headers: { 'idempotency-key': 'k' } })
  await one(request)
  for (const wrapper of [one, another]) await expect(wrapper(request)).rejects.toThrow(/run this request already/)
  expect(pay).toHaveBeenCalledTimes(1)
})

test('Hono: a wrapper on a later route that only matches too does not take the guard away', async () => {
  const { guard } = watchedGuard()
  const pay = (c) => c.text(crypto.randomUUID())
  const app = new Hono().use(forHono(guard, { tenant: 'shop' })).post('/pay', pay)
  app.post('/:action', forHono(guard, { tenant: 'shop', resumable: true }), pay)
  expect(await twice(`${(await serve(listenerOf(app.fetch))).url}/pay`)).toBe('replayed')
})
